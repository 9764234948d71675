"""From a plan or a run to its record."""

import math
from statistics import fmean

from minnet.data.dataset import shape_text
from minnet.errors import UsageError
from minnet.memory import format_size
from minnet.notices import counted
from minnet.planning.plans import Plan
from minnet.planning.request import Request
from minnet.planning.summary import FATES, chunks_text, feature_notes, layer_rows
from minnet.report.explanation import Accountant
from minnet.report.quality import run_quality
from minnet.report.record import (
    LayerRecord,
    Placement,
    PlanRecord,
    Record,
    RunRecord,
    StepRecord,
    TensorRecord,
)
from minnet.report.samples import sample_predictions
from minnet.report.stages import stage_names
from minnet.report.stops import BOUNDLESS, slider_stops
from minnet.training.request import Training
from minnet.training.run import Run, Usage, seconds_by_use
from minnet.training.scores import scaled_note, shortened


def record_of(subject: Plan | Run) -> Record:
    if not isinstance(subject, Plan | Run):
        raise UsageError(f"a report is of a plan or a run, not of a {type(subject).__name__}")
    plan = subject.plan if isinstance(subject, Run) else subject
    stops = slider_stops(plan)
    tensors: dict[TensorRecord, int] = {}
    plans = [_plan_record(stop, stop.request is not plan.request, tensors) for stop in stops]
    network = plan.request.network
    frozen = network.frozen if isinstance(plan.request, Training) else 0
    return Record(
        format="minnet report 1",
        purpose=plan.request.purpose,
        subject=_subject(plan.request),
        facts=_facts(plan),
        batch_size=plan.batch_size,
        minimum=plan.minimum,
        outside=plan.outside,
        tensors=list(tensors),
        plans=plans,
        chosen=stops.index(plan),
        run=_run_record(subject) if isinstance(subject, Run) else None,
        frozen_from=network.trained * network.dtype.itemsize,
        frozen_bytes=frozen * network.dtype.itemsize,
    )


def _plan_record(plan: Plan, needs_spill: bool, tensors: dict[TensorRecord, int]) -> PlanRecord:
    """Adds to `tensors` those that no earlier plan had."""
    accountant, buffers = Accountant(plan), []
    for buffer in plan.buffers:
        tensor = TensorRecord(
            name=buffer.name,
            kind=buffer.kind,
            shape=f"{shape_text(buffer.shape)} {buffer.dtype}",
            size=buffer.size,
            resident=buffer.scope == "run",
            **vars(accountant.account(buffer)),
        )
        number = tensors.setdefault(tensor, len(tensors))
        buffers.append(
            Placement(tensor=number, offset=buffer.offset, start=buffer.start, end=buffer.end)
        )
    return PlanRecord(
        budget=min(plan.budget, BOUNDLESS),
        peak=plan.peak,
        needs_spill=needs_spill,
        chunk_size=plan.chunk_size,
        passes=plan.passes,
        threads=plan.threads,
        prefetch=plan.prefetch,
        extra_work=plan.extra_work,
        spill_bytes=plan.spill_bytes,
        spill_traffic=plan.spill_traffic,
        fates={name: FATES[choice] for name, choice in plan.choices.items()},
        layers=[LayerRecord(**vars(row)) for row in layer_rows(plan)],
        steps=[
            StepRecord(name=step.name, stage=stage, pass_number=step.pass_number, role=step.role)
            for step, stage in zip(plan.steps, stage_names(plan), strict=True)
        ],
        buffers=buffers,
        notes=chunks_text(plan) + feature_notes(plan),
    )


def _subject(request: Request) -> str:
    network, shape = request.network, request.source.x_shape
    sample = shape_text(shape) if len(shape) > 1 else counted(shape[0], "input")
    net = f"{counted(len(network.sites), 'layer')} with {counted(network.weight_count, 'weight')}"
    return f"{net}, on {counted(len(request.source), 'sample')} of {sample}"


def _facts(plan: Plan) -> dict[str, str]:
    request = plan.request
    facts = {"backend": request.resources.backend.name, "dtype": request.network.dtype.name}
    if isinstance(request, Training):
        facts["optimizer"] = request.recipe.optimizer.name
        facts["loss"] = shortened(request.recipe.loss.name, 40) + scaled_note(request.schema)
    facts["batch"] = f"{plan.batch_size:,}"
    if plan.workers > 1:
        facts["batch"] += " for each worker"
        facts["workers"] = f"{plan.workers}, {format_size(plan.machine_bytes)} on one machine"
    if plan.host_bytes:
        facts["on the host"] = format_size(plan.host_bytes)
    return facts


def _run_record(run: Run) -> RunRecord:
    return RunRecord(
        epochs=run.epochs,
        stop_reason=str(run.stop_reason),
        best_epoch=run.best_epoch,
        measured_peak=run.memory.peak,
        history={
            name: [float(value) if math.isfinite(value) else None for value in values]
            for name, values in run.history.items()
            if len(values) == run.epochs  # a callback may have added a list of its own
        },
        seconds=seconds_by_use(run),
        timed_epochs=len(run.usage),
        readings=_readings(run.usage),
        samples=sample_predictions(run),
        quality=run_quality(run),
    )


def _readings(usage: list[Usage]) -> dict[str, str]:
    """Averages over time, and the most memory that the process had at the end of an epoch."""
    if not usage:
        return {}
    seconds = [epoch.seconds for epoch in usage]
    readings = {"cores busy": f"{fmean([epoch.cpu for epoch in usage], seconds):.1f}"}
    for key, name, form in ("utilisation", "GPU busy", "{:.0%}"), ("power", "power", "{:.0f} W"):
        if all(key in epoch.device for epoch in usage):
            readings[name] = form.format(fmean([epoch.device[key] for epoch in usage], seconds))
    return readings | {"process memory": format_size(max(epoch.resident for epoch in usage))}
