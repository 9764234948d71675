"""Nets and weights to and from other programs. None of those does minnet's arithmetic.

tracing, from_torch, modules   a PyTorch module's operations, as layers, and as a `Model`
to_torch                       a model as a PyTorch module
onnx_layers, onnx_file         a model as ONNX
weights, pretrained            `weights=`: state dicts, and files as they are published
"""
