"""What a job's events have measured, under Trainer's names."""

from hone.v1.job_pb2 import Event


def figures_of(event: Event) -> dict[str, float]:
    """An entry as Trainer's `log_history` has it; empty for an event without figures."""
    if event.HasField("evaluation"):
        measured = event.evaluation
        return {"step": measured.step, "epoch": measured.epoch} | dict(
            sorted(measured.metrics.items())
        )
    if not event.HasField("metrics"):
        return {}
    names = ["step", "epoch", "loss", "grad_norm", "learning_rate", "tokens_per_second"]
    names += ["aux_loss"] if event.metrics.HasField("aux_loss") else []
    logged = {name: getattr(event.metrics, name) for name in names}
    return logged | dict(sorted(event.metrics.metrics.items()))
