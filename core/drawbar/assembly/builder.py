"""Builds components from their specs, each once, so that one trainer can run several jobs on the same model."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from drawbar.assembly.samplers import build_sampler, takes_batch_size
from drawbar.assembly.specs import DataSpec, TrainDataSpec, ValidationSpec, location_of, run_spec
from drawbar.base import rng
from drawbar.base.errors import ConfigError, DataError
from drawbar.base.protocols import Backend, Metric, Mixer, Precision
from drawbar.comm.mesh import Mesh
from drawbar.comm.single import choose_device
from drawbar.components.spec import Component, ComponentSpec
from drawbar.components.state import ComponentStates
from drawbar.config.loading import config_yaml
from drawbar.config.origin import Origin
from drawbar.config.schema import Config
from drawbar.data.loader import BatchFetcher
from drawbar.data.plan import Planner
from drawbar.data.reading import Reader
from drawbar.data.sample_keys import set_skipped_keys
from drawbar.data.source import BoundSource, Data
from drawbar.data.split import FixedSplitter, Splitter
from drawbar.data.workers import Workers
from drawbar.train.evaluation import ValidationSet
from drawbar.train.hooks import Hooks, implementations_of
from drawbar.train.model_runner import ModelRunner
from drawbar.train.modes import enter_train_mode
from drawbar.train.redo_hooks import RedoHooks
from drawbar.train.run import Job, Mode

_OF_RUNNER = ("model", "loss", "losses", "frozen", "precision", "callbacks")
_TRAINING_OF_RUNNER = ("seed", "model_seed", "micro_batch_size", "deterministic", "compile")


class Assembly:
    """A job calls these in order: `start_mesh`, the data's builders, `start_fetcher`, `build_runner`, `build_job`."""

    def __init__(self, config: Config, origin: Origin) -> None:
        self.spec, self.config, self.training = run_spec(config, origin), config, config.training
        self.save_dir = location_of(config, config.training.save_dir, "training.save_dir")
        self.mesh: Mesh | None = None
        self.components: dict[str, Component] = {}
        """All that was built so far, by config path."""
        self.runner: ModelRunner | None = None

    def variant(self, config: Config, origin: Origin) -> Assembly:
        """For the same ranks with other settings. It shares a model that exists, if all around it is the same."""
        other = Assembly(config, origin)
        other.mesh = self.start_mesh()
        same = [getattr(config, key) is getattr(self.config, key) for key in _OF_RUNNER]
        same += [getattr(config.training, key) == getattr(self.training, key) for key in _TRAINING_OF_RUNNER]
        if all(same) and (self.runner is not None or self.spec.model.factory is None):
            other.runner = self.build_runner(other.mesh)
            other.components = {path: each for path, each in self.components.items() if path.startswith(_OF_RUNNER)}
        return other

    def build(self, spec: ComponentSpec, protocol: type | None = None) -> Any:
        if spec.path not in self.components:
            with self._building(spec.path):
                self.components[spec.path] = spec.build()
        instance = self.components[spec.path].instance
        methods = [name for name, member in vars(protocol or object).items() if name[0] != "_" and callable(member)]
        if protocol and (lacking := [name for name in methods if not hasattr(instance, name)]):
            message = f"a {type(instance).__name__} is no drawbar.{protocol.__name__}: it lacks {', '.join(lacking)}"
            raise ConfigError(message, spec.path)
        return instance

    def build_function(self, spec: ComponentSpec) -> Any:
        if not callable(function := self.build(spec)):
            raise ConfigError(f"expected a function, got a {type(function).__name__}", spec.path)
        return function

    def start_mesh(self) -> Mesh:
        if self.mesh is None:
            backend, device = self.build(self.spec.backend, Backend), choose_device(self.training.device)
            try:
                backend.start(device)
            except ConfigError as error:
                raise error.under("backend") from None
            self.mesh = Mesh(backend)
        return self.mesh

    def build_source(self, name: str, spec: DataSpec, training: bool) -> BoundSource:
        map_, collate = (None if part is None else self.build_function(part) for part in (spec.map, spec.collate))
        dataset, size, sampler = self.build(spec.source), spec.global_batch_size, None
        default_size = self.training.largest_batch_size if training else self.training.batch_size_outside_training
        if spec.sampler is not None:  # not among the components, since it has neither hooks nor saved state
            with self._building(spec.sampler.path):
                sampler = build_sampler(spec.sampler, dataset, size or default_size)
        data = Data(dataset, map=map_, collate=collate, shuffle=spec.shuffle, sampler=sampler, global_batch_size=size)
        if self.training.num_workers:
            parts = [self.components[part.path] for part in (spec.source, spec.map, spec.collate) if part]
            _refuse_hooks_in_workers(parts)
        source = BoundSource(spec.path, name, data, self.training.seed, training)
        differs = source.has_batch_sampler and size not in (None, getattr(sampler, "batch_size", None))
        if differs and spec.sampler and not takes_batch_size(spec.sampler):
            message = "would have no effect, since the batch sampler sets the size. Remove one of the two."
            raise ConfigError(message, f"{spec.path}.global_batch_size")
        return source

    def build_planner(self, spec: TrainDataSpec) -> Planner:
        sources = {name: self.build_source(name, each, training=True) for name, each in spec.sources.items()}
        mixer = None if spec.mixer is None else self.build(spec.mixer, Mixer)
        if mixer is not None:
            try:
                mixer.bind({name: source.length for name, source in sources.items()}, self.training.seed)
            except ConfigError as error:
                raise error.under("mixer") from None
        try:
            set_skipped_keys(sources, self.training.skip_samples or ())
        except ConfigError as error:
            raise error.under("training.skip_samples") from None
        if isinstance(self.training.global_batch_size, dict):
            _check_ramp(sources.values())
        return Planner(sources, mixer, self.training.global_batch_size)

    def build_validation(self, spec: ValidationSpec) -> tuple[dict[str, ValidationSet], dict[str, Component]]:
        sets = {}
        for name, each in spec.sets.items():
            data = self.build(each.source) if each.is_function else self.build_source(name, each, training=False)
            sets[name] = ValidationSet(data, each.weights)
        return sets, {name: Component(each.path, self.build(each, Metric)) for name, each in spec.metrics.items()}

    @contextmanager
    def start_fetcher(self, mesh: Mesh, sources: Iterable[object], inference: bool = False) -> Iterator[BatchFetcher]:
        """Start the workers. Do this before the model is built, so that they do not inherit its memory."""
        by_path = {source.path: source for source in sources if isinstance(source, BoundSource)}
        count = self.training.num_workers if any(not source.iterable for source in by_path.values()) else 0
        splitter = (
            FixedSplitter(by_path, mesh.data_rank, mesh.data_size, self.training.micro_batch_size)
            if self.training.micro_batch_size
            else Splitter(by_path, mesh.data_rank, mesh.data_size, self.training.gradient_accumulation)
        )
        reader = Reader(by_path, self.config.mixer is not None, inference)
        with closing(Workers(reader, count, pin_memory=mesh.device.type == "cuda")) as workers:
            yield BatchFetcher(workers, splitter, mesh.device, in_step=mesh.world_size > 1, mesh=mesh)

    def build_runner(self, mesh: Mesh, restoring: bool = False) -> ModelRunner:
        """`restoring` tells `on_model_built` that a checkpoint is sure to fill the whole model."""
        if self.runner is not None:
            return self.runner
        spec = self.spec
        precision = self.build(spec.precision, Precision)
        losses = {path: self.build(loss) for path, loss in spec.losses.items()}
        for callback in spec.callbacks:
            _check_callback(self.build(callback), callback.path)
        frozen = {name: _module(self.build(each), each.path) for name, each in spec.frozen.items()}
        model = self._build_model(mesh, restoring)
        for name, module in frozen.items():
            if not set(model.parameters()).isdisjoint(module.parameters()):
                raise ConfigError("shares parameters with the model. Give it a copy.", f"frozen.{name}")
            module.requires_grad_(False).eval().to(mesh.device)
        for loss in losses.values():
            if isinstance(loss, nn.Module):
                loss.to(mesh.device)
        self.runner = ModelRunner(model, losses, frozen, mesh, precision, self.training)
        return self.runner

    def build_hooks(self, mesh: Mesh) -> Hooks:
        return Hooks(_instances(self._in_hook_order()), mesh.device)

    def build_redo_hooks(self, mesh: Mesh) -> RedoHooks:
        """Without the components that set `only_observes`, such as loggers."""
        instances = _instances(self._in_hook_order()).items()
        return RedoHooks({path: each for path, each in instances if not _only_observes(each)}, mesh.device)

    def build_job(self, mode: Mode, runner: ModelRunner, fetcher: BatchFetcher, **parts: Any) -> Job:
        """`parts` are further fields of `Job`, or take the place of the config's `hooks` and `states`."""
        # The model and iterable sources are saved in their own ways, and frozen modules never.
        elsewhere = {"model", *(each.path for each in self.spec.frozen.values())}
        elsewhere |= {path for path, source in fetcher.sources.items() if source.iterable}
        states = ComponentStates(each for each in self._in_hook_order() if each.path not in elsewhere)
        parts = {"hooks": self.build_hooks(runner.mesh), "states": states, **parts}
        text = config_yaml(self.config, self.spec.origin)
        return Job(mode=mode, config=self.config, config_yaml=text, runner=runner, fetcher=fetcher, **parts)

    def close(self) -> None:
        if self.mesh is not None:
            self.mesh.backend.close()

    @contextmanager
    def _building(self, path: str) -> Iterator[None]:
        """Each component draws from a seed of its own, so that adding one changes no other."""
        with rng.seeded(rng.derive_seed(self.training.seed, "building", path)):
            try:
                yield
            except DataError as error:
                raise DataError(f"{path}: {error}") from None

    def _build_model(self, mesh: Mesh, restoring: bool) -> nn.Module:
        def build() -> nn.Module:
            self.components["model"] = self.spec.model.build()
            return _module(self.components["model"].instance, "model")

        training = self.training
        with rng.seeded(training.seed if training.model_seed is None else training.model_seed, mesh.device):
            model = mesh.backend.build_model(build)
            enter_train_mode(model)
            self.build_hooks(mesh).call("on_model_built", model=model, restoring=restoring)
        if lazy := [name for name, parameter in model.named_parameters() if is_lazy(parameter)]:
            raise ConfigError(f"{lazy[0]} has no shape yet. Run the model once on a sample where it is built.", "model")
        return model

    def _in_hook_order(self) -> list[Component]:
        """The model comes first. Callbacks come last, so that they see what the other components did."""
        return sorted(self.components.values(), key=lambda c: (c.path != "model", c.path.startswith("callbacks.")))


def _only_observes(component: object) -> bool:
    return inspect.getattr_static(component, "only_observes", False) is True


def _check_ramp(sources: Collection[BoundSource]) -> None:
    for source in sources:
        if source.has_batch_sampler and source.batch_size is None:
            message = f"cannot be a ramp, since the batch sampler of {source.path} sets the size of its steps"
            raise ConfigError(message, "training.global_batch_size")
    if all(source.batch_size for source in sources):
        raise ConfigError(
            "is a ramp without effect, since every source sets its own size", "training.global_batch_size"
        )


def _check_callback(callback: Any, path: str) -> None:
    if isinstance(callback, type):
        raise ConfigError(f"is the class {callback.__name__}. Give an instance of it.", path)
    if not implementations_of(callback, path) and not hasattr(callback, "state_dict"):
        raise ConfigError("implements no hook. Mark its methods with @drawbar.hookimpl.", path)


def _refuse_hooks_in_workers(components: Iterable[Component]) -> None:
    for path, instance in _instances(components).items():
        if hooks := implementations_of(instance, path).keys() - {"on_train_end"}:
            message = f"has {min(hooks)}, but workers read ahead from copies of it. Set training.num_workers to 0."
            raise ConfigError(message, path)


def _instances(components: Iterable[Component]) -> Mapping[str, object]:
    """By path. An object that serves under two paths comes once, so that it gets each hook once."""
    unique = {id(nested.instance): nested for component in components for nested in component.walk()}
    return {each.path: each.instance for each in unique.values()}


def _module(built: Any, path: str) -> nn.Module:
    if not isinstance(built, nn.Module):
        found = "the class itself" if isinstance(built, type) else f"a {type(built).__name__}"
        raise ConfigError(f"expected a torch.nn.Module, got {found}", path)
    return built
