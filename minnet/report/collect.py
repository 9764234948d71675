"""From a plan or a run to its record."""

import math
import platform
from statistics import fmean

import numpy as np

import minnet
from minnet.advice import for_the_shell
from minnet.data.subset import whole_of
from minnet.errors import UsageError
from minnet.memory import format_size
from minnet.nets import Network
from minnet.notices import counted
from minnet.planning import Plan
from minnet.planning.summary import FATES, layer_rows
from minnet.report.explanation import arithmetic, map_notes, reasons, steps_in_use
from minnet.report.quality import fingerprint, run_quality
from minnet.report.record import (
    Placement,
    PlanRecord,
    Record,
    RunRecord,
    StepRecord,
    TensorRecord,
)
from minnet.report.samples import sample_predictions
from minnet.report.stops import BOUNDLESS, slider_stops
from minnet.shapes import shape_text
from minnet.training.balance import cure_for_missed_classes
from minnet.training.request import Training, training_of
from minnet.training.run import Run, Usage, seconds_by_use
from minnet.training.scores import scaled_note, shortened


def record_of(subject: Plan | Run, rows: bool = False) -> Record:
    if not isinstance(subject, Plan | Run):
        raise UsageError(f"a report is of a plan or a run, not of a {type(subject).__name__}")
    run, plan = (subject, subject.plan) if isinstance(subject, Run) else (None, subject)
    stops = slider_stops(plan)
    tensors: dict[TensorRecord, int] = {}
    plans = [_plan_record(stop, stop.request is not plan.request, tensors) for stop in stops]
    network = plan.request.network
    made = run.model.network if run else network  # the folds may have chosen another net
    frozen = network.frozen if isinstance(plan.request, Training) else 0
    return Record(
        format="minnet report 1",
        purpose=plan.request.purpose,
        subject=_subject(plan, made),
        facts=_facts(plan) | ({"optimizer": run.optimizer.name} if run else {}),
        minimum=plan.minimum,
        outside=plan.outside,
        tensors=list(tensors),
        plans=plans,
        chosen=stops.index(plan),
        run=_run_record(run, rows) if run else None,
        frozen_from=network.trained * network.dtype.itemsize,
        frozen_bytes=frozen * network.dtype.itemsize,
        recipe=_recipe(plan.request, run) if isinstance(plan.request, Training) else {},
        versions={
            "minnet": minnet.__version__,
            "NumPy": np.__version__,
            "Python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
        },
    )


def _plan_record(plan: Plan, needs_spill: bool, tensors: dict[TensorRecord, int]) -> PlanRecord:
    """Adds to `tensors` those that no earlier plan had."""
    choices, buffers = plan.choices, []
    for buffer in plan.buffers:
        tensor = TensorRecord(
            name=buffer.name,
            kind=buffer.kind,
            shape=f"{shape_text(buffer.shape)} {buffer.dtype}",
            size=buffer.size,
            resident=buffer.scope == "run",
            arithmetic=arithmetic(plan, buffer),
            why=reasons(plan, buffer, choices),
            writer=buffer.writer,
            last_reader=buffer.last_reader,
        )
        number = tensors.setdefault(tensor, len(tensors))
        in_use = steps_in_use(plan, buffer)
        buffers.append(Placement(number, buffer.offset, buffer.start, buffer.end, in_use))
    return PlanRecord(
        budget=min(plan.budget, BOUNDLESS),
        peak=plan.peak,
        needs_spill=needs_spill,
        chunk_size=plan.chunk_size,
        threads=plan.threads,
        prefetch=plan.prefetch,
        extra_work=plan.extra_work,
        spill_bytes=plan.spill_bytes,
        spill_traffic=plan.spill_traffic,
        fates={name: FATES[choice] for name, choice in choices.items()},
        layers=layer_rows(plan),
        steps=step_records(plan),
        buffers=buffers,
        notes=map_notes(plan),
    )


def step_records(plan: Plan) -> list[StepRecord]:
    records, turned = [], False
    for step in plan.steps:
        turned = turned or step.backward  # what is recomputed after the turn belongs to backward
        direction = "backward" if turned else "forward"
        stage = direction if step.phase == "training" else step.phase
        block = "" if step.layer is None else str(step.layer).partition(".")[0]
        records.append(StepRecord(step.name, stage, step.pass_number, step.role, block))
    return records


def _recipe(request: Training, run: Run | None) -> dict[str, str]:
    """All that decides the result, as text."""
    data, _ = whole_of(request.source.dataset)
    options = request.recipe.plain()
    settings = options.pop("optimizer")
    net = run.model.net if run and request.recipe.net_shape == "any" else request.network.net
    found = {
        "data": data.name or "unnamed",
        "data fingerprint": fingerprint(data),
        "samples": f"{len(data):,} of {shape_text(data.input_shape)}",
        "net": repr(net),
        "first weights": "a model's" if request.start else "random",
        "optimizer": settings.pop("name"),
        **settings,
        **options,
        **({"the folds chose": run.folds.chosen} if run and run.folds else {}),
        "backend": request.resources.backend.name,
        **request.resources.that_round(),
    }
    return {name: _text(value) for name, value in found.items()}


def _text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(item)}" for name, item in value.items() if item)
    if isinstance(value, list | tuple):
        return ", ".join(f"{x:.4g}" if isinstance(x, float) else _text(x) for x in value)
    return "none" if value is None else str(value)


def _subject(plan: Plan, network: Network) -> str:
    request, shape = plan.request, plan.request.source.x_shape
    sample = shape_text(shape) if len(shape) > 1 else counted(shape[0], "input")
    net = f"{counted(len(network.sites), 'layer')} with {counted(network.weight_count, 'weight')}"
    return f"{net}, on {counted(len(request.source.dataset), 'sample')} of {sample}"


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


def _run_record(run: Run, rows: bool) -> RunRecord:
    quality, advice = run_quality(run), run.hints
    if any(one.weak for one in quality.classes):
        cure = cure_for_missed_classes(training_of(run.plan))
        advice = [f"Not every {quality.noun} has been learnt. " + cure, *advice]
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
        samples=sample_predictions(run, rows),
        quality=quality,
        trials=[str(one) for one in (run.folds, *run.folds.trials)] if run.folds else [],
        search_seconds=run.folds.seconds if run.folds else 0,
        repeat=run.command or run.call,
        advice=[for_the_shell(hint) if run.command else hint for hint in advice],
        labels=curve_labels(run),
    )


def curve_labels(run: Run) -> dict[str, str]:
    """For the curves that "training" and "validation" alone would not describe."""
    if training_of(run.plan).class_weights is None:
        return {}
    return {"loss": "training, class-weighted", "val_loss": "validation, unweighted"}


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
