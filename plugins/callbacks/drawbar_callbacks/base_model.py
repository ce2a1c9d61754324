"""Starts training from weights that were trained elsewhere."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from typing import Any

import attrs
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

import drawbar
from drawbar_callbacks.common import as_list, log
from drawbar_callbacks.running_stats import statistics_of

_NEED_PATH = ("checkpoint", "weights", "into", "rename", "skip", "strict")


@attrs.define(kw_only=True, eq=False, slots=False)
class LoadBaseModel:
    """Before training, calls the model's own `load_base_model()`, or loads what fits from `path`.

    `path` is a run's save_dir, a checkpoint's folder, or published weights as `load_weights` takes them. `checkpoint`
    is a step or "best", and `weights` picks named weights such as "ema". `rename` maps prefixes of the stored names,
    and `into` names the submodule that takes them. `skip` and `freeze` are patterns of the model's names. With
    `strict`, a name that is missing, unexpected or of another shape is an error.
    """

    path: str | None = attrs.field(default=None, converter=attrs.converters.optional(os.fsdecode))
    checkpoint: int | str | None = None
    weights: str | None = None
    into: str | None = None
    rename: Mapping[str, str] | None = None
    skip: str | Sequence[str] = ()
    strict: bool = False
    freeze: str | Sequence[str] = ()

    def __attrs_post_init__(self) -> None:
        if self.path == "":
            raise drawbar.ConfigError("is empty", "path")
        for option in _NEED_PATH:
            if self.path is None and getattr(self, option):
                raise drawbar.ConfigError("has no effect without path", option)
        self._report: drawbar.LoadReport | None = None
        self._waiting: list[RemovableHandle] = []
        self._frozen_norms: list[nn.Module] = []

    @drawbar.hookimpl
    def on_model_built(self, model: nn.Module, restoring: bool) -> None:
        if self.into is not None and self.into not in (modules := dict(model.named_modules(remove_duplicate=False))):
            advice = drawbar.suggest(self.into, filter(None, modules))
            raise drawbar.ConfigError(f"the model has no submodule '{self.into}'. {advice}", "into")
        unbuilt = [m for m in model.modules() if any(p.is_meta for p in m.parameters(recurse=False))]
        if self.path is None:
            self._call_own_method(model, restoring)  # also when restoring: it may freeze or add modules
        elif unbuilt and not restoring:  # they get their memory when they are sharded
            self._waiting = [module.register_forward_pre_hook(self._refuse_use) for module in unbuilt]
        elif not restoring:
            self._load(model)
        self._freeze(model)

    @drawbar.hookimpl
    def on_train_start(self, run: drawbar.Run) -> None:
        for module in self._frozen_norms:
            module.eval()
        if self._stop_waiting() and not run.resumed:
            if run.config.training.initial_checkpoint_dir:
                raise drawbar.ConfigError(
                    "would overwrite training.initial_checkpoint_dir, as the model is built on meta. Use one.", "path"
                )
            self._load(run.model, shard_of=run.shard_of)
        report, self._report = self._report, None
        if report is None or run.resumed or run.rank != 0:
            return
        rows = [[name, outcome] for outcome, names in attrs.asdict(report).items() for name in names]
        run.publish(drawbar.Table("load_base_model", ["name", "outcome"], rows))
        if report.mismatched:
            log.warning("Not loaded from the base model, as their shapes differ: %s", ", ".join(report.mismatched))

    def _call_own_method(self, model: nn.Module, restoring: bool) -> None:
        if not callable(method := getattr(model, "load_base_model", None)):
            raise drawbar.ConfigError(f"is required, since {type(model).__name__} has no load_base_model()", "path")
        with _recording_loads(model) as written:
            result = method()
        origin = f"{type(model).__name__}.load_base_model()"
        if hasattr(result, "missing_keys"):  # what load_state_dict returns, perhaps that of a submodule
            missing = list(result.missing_keys)
            loaded = sorted(written.keys() - missing)
            result = drawbar.LoadReport(loaded=loaded, missing=missing, unexpected=list(result.unexpected_keys))
        self._report = result if isinstance(result, drawbar.LoadReport) else None
        if not restoring and self._report and not self._report.loaded:
            raise drawbar.ConfigError(f"{origin} loaded no weights: {result}")
        if not restoring and (lost := [name for name, value in written.items() if value.is_meta]):
            advice = "Set `path`, or turn off backend.build_on_meta."
            raise drawbar.ConfigError(f"{origin} cannot load {lost[0]}, as the model is built on meta. {advice}")
        log.info("Base model from %s%s", origin, f": {result}" if self._report else "")

    def _load(self, model: nn.Module, **sharding: Any) -> None:
        origin = drawbar.Location(str(self.path))
        inside = f"{self.into}." if self.into else ""
        rename = {"": inside} if inside else {}
        rename |= {old: inside + new for old, new in (self.rename or {}).items()}
        try:
            options = {"path": self.path, "checkpoint": self.checkpoint, "weights": self.weights, **sharding}
            report = drawbar.load_weights(model, strict=False, skip=as_list(self.skip), rename=rename, **options)
        except drawbar.CheckpointError as error:
            raise drawbar.ConfigError(str(error), "path") from None
        self._report = report = attrs.evolve(report, missing=[n for n in report.missing if n.startswith(inside)])
        if not report.loaded:
            raise drawbar.ConfigError(f"nothing in {origin} fits: {report}. Set `into` or `rename`.", "path")
        if self.strict and not report.fits:
            raise drawbar.ConfigError(f"{origin} does not fit: {report}. Skip these, or turn this off.", "strict")
        log.info("Base model from %s%s: %s", origin, f", weights '{self.weights}'" if self.weights else "", report)

    def _freeze(self, model: nn.Module) -> None:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        frozen, patterns = set(), as_list(self.freeze)
        for pattern in patterns:
            matches = [name for name in parameters if _matches(name, pattern)]
            if not matches:
                advice = drawbar.suggest(pattern, parameters)
                raise drawbar.ConfigError(f"'{pattern}' matches no parameter. {advice}", "freeze")
            for name in matches:
                frozen.add(parameters[name].requires_grad_(False))
        # In train mode a frozen batch norm layer would still move its running statistics.
        self._frozen_norms = []
        for prefix, module in model.named_modules() if patterns else ():
            own, statistics = set(module.parameters()), statistics_of(module)
            named = any(_matches(f"{prefix}.{name}", pattern) for name in statistics for pattern in patterns)
            if statistics and not list(module.children()) and (own <= frozen if own else named):
                self._frozen_norms.append(module)

    def _stop_waiting(self) -> bool:
        waiting, self._waiting = self._waiting, []
        for handle in waiting:
            handle.remove()
        return bool(waiting)

    def _refuse_use(self, *_: object) -> None:
        raise drawbar.ConfigError(
            "this job would run the model without its base weights, which a model built on meta gets only when "
            "training starts. Turn off backend.build_on_meta, or train first.",
            "callbacks.load_base_model.path",
        )


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")


@contextmanager
def _recording_loads(model: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Afterwards holds the model's tensors that are new, or that `load_state_dict` had a value for."""
    untouched = {id(value): value for value in model.state_dict(keep_vars=True).values()}

    def record(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
        for name, value in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if prefix + name in state:
                untouched.pop(id(value), None)

    written: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_load_state_dict_pre_hook(record))
        yield written
    state = model.state_dict(keep_vars=True).items()
    written.update((name, value) for name, value in state if isinstance(value, Tensor) and id(value) not in untouched)
