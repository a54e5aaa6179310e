"""`stoker.torch.DataLoader`."""

import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torch.utils import data
from torch.utils.data.dataloader import DataLoader as TorchsLoader

from stoker.data.engine import Engine
from stoker.data.explain import explain
from stoker.data.processes.parcel import Parcel
from stoker.data.tuner import Kind
from stoker.torch.epoch import Epoch
from stoker.torch.fetching import AsWritten, fetcher_for
from stoker.torch.iterables import Streamed
from stoker.torch.order import EpochOrder, Progress, checked, state_of

T_co = TypeVar("T_co", covariant=True)
_LIGHTNING = "lightning.", "pytorch_lightning.", "lightning_fabric."


class _LeftOut(int):
    """Reads as torch's default of 0, and survives a framework's copying of the arguments."""


class DataLoader(TorchsLoader[T_co]):
    """torch's DataLoader, with the same arguments, order and batches, on Stoker's workers.

    Leave `num_workers` out to have the workers tuned; a given number is honoured, 0 too. `prefetch_factor`,
    `multiprocessing_context` and `in_order` are hints. torchvision's ImageFolder, CIFAR and MNIST data sets with
    common transforms run on the fused path; `explain()` says what keeps any other off it.
    """

    def __init__(
        self,
        dataset: data.Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: data.Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: data.Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int = _LeftOut(0),
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        tuned = isinstance(num_workers, _LeftOut)
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            1 if tuned else num_workers,  # with 0, torch would refuse the other settings of workers
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
        )
        self.in_order = in_order
        if tuned:
            self.num_workers, self.prefetch_factor = num_workers, prefetch_factor
        self._progress = Progress()
        self._order: EpochOrder | None = None  # of the latest epoch, until it ends
        self._latest: weakref.ref[Epoch] | None = None
        self._engine: Engine | None = None
        self._policy: tuple[Any, ...] = ()
        self._path = ""
        self._in_workers: AsWritten | Streamed | None = None
        if not self._is_torchs:
            engine = self._engine_for(self._fetcher())
            if engine.in_use.kind == "processes":  # their imports overlap the rest of the script's set-up
                engine.processes.warm_up(["stoker.torch", *sys.modules.keys() & {"torchvision"}])

    def check_worker_number_rationality(self) -> None:
        """Workers that wait for storage may well outnumber the cores."""

    @property
    def _is_torchs(self) -> bool:
        own_iterator = type(self)._get_iterator is not TorchsLoader._get_iterator
        return own_iterator or isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe)

    @property
    def _is_tuned(self) -> bool:
        return isinstance(self.num_workers, _LeftOut) and not isinstance(self.dataset, data.IterableDataset)

    @property
    def _initialises_workers(self) -> bool:
        """Lightning's function only seeds them, which is done for each sample anyway."""
        function = getattr(self.worker_init_fn, "func", self.worker_init_fn)
        return function is not None and not str(getattr(function, "__module__", "")).startswith(_LIGHTNING)

    def _fetcher(self) -> AsWritten | Streamed:
        """Made anew for each epoch, since scripts change a data set's transform or samples between them."""
        fetcher: AsWritten | Streamed
        if isinstance(self.dataset, data.IterableDataset):
            fetcher = Streamed(self.dataset, self.collate_fn, self.batch_size, self.drop_last)
        else:
            fetcher = fetcher_for(self.dataset, self.collate_fn, self._auto_collation)
        self._path = fetcher.describe()
        return fetcher

    def _engine_for(self, fetcher: AsWritten | Streamed, anew: bool = False) -> Engine:
        count = None if self._is_tuned else int(self.num_workers)
        kinds: set[Kind] = {"serial", "threads", "processes"}
        if self._initialises_workers or (fetcher.is_users and count):
            kinds = {"processes"}
        elif fetcher.is_users:  # it may hold what only its own thread may use, such as an SQLite connection
            kinds = {"serial", "processes"}
        watch_draws = fetcher.is_users or self.collate_fn is not data.default_collate
        if self._engine is None or anew or self._policy != (count, kinds, watch_draws):
            subject = f"{type(self.dataset).__name__} by {type(self.sampler).__name__}"
            self._engine, self._policy = Engine(subject, count, kinds, watch_draws), (count, kinds, watch_draws)
        self._engine.indispensable = "worker_init_fn" * self._initialises_workers
        return self._engine

    def __iter__(self) -> Any:
        if self._is_torchs or not self._can_have_workers():
            return super().__iter__()
        lasting = self.persistent_workers and self._engine is not None and self._engine.worker_pids()
        if not (lasting and self._in_workers and self._in_workers.is_users):
            self._in_workers = self._fetcher()
        fetcher, latest = self._in_workers, self._latest and self._latest()
        streams, abandoned = isinstance(fetcher, Streamed), self._order is not None
        engine = self._engine_for(fetcher, anew=streams and abandoned and latest is not None)
        # What the user's code did in a worker is forgotten between epochs, where it could show.
        restart = (streams and abandoned) or ((streams or self._initialises_workers) and not self.persistent_workers)
        self._order = EpochOrder(self, self._progress)
        epoch = Epoch(self, engine, fetcher, self._order, self._is_tuned, restart)
        self._latest = weakref.ref(epoch)
        return epoch

    def _can_have_workers(self) -> bool:
        """Code that needs to be in a worker, and that only a fork can copy, goes to torch's workers."""
        sharded = self.num_workers and isinstance(self.dataset, data.IterableDataset)
        if not self._progress.epochs and (
            sharded or (self._initialises_workers and (self.num_workers or self._is_tuned))
        ):
            try:
                Parcel(self._fetcher().cargo(self.worker_init_fn), may_import=True)
            except Exception as error:
                self._path = f"torch's own loader runs it, since it needs workers and cannot be copied ({error})."
                warnings.warn(self._path, stacklevel=3)
                return False
        return True

    def _note_end(self, order: EpochOrder) -> None:
        if order is self._order:
            self._order = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch delivered, as plain JSON values."""
        return state_of(self, self._progress, self._order)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next loop finish the saved epoch, in its order and with its random draws."""
        state = checked(state, self)
        # Lightning never asks past an epoch's last batch, and after loading it goes on with the next epoch.
        by_lightning = str(sys._getframe(1).f_globals.get("__name__")).startswith(_LIGHTNING)
        if by_lightning and state["epoch"] is not None and state["epoch"]["delivered"] == state["batches"]:
            state["epoch"] = None
        self._progress.resume(state)

    def explain(self) -> str:
        """Which path the data takes, how long the loop waited, what each stage cost, and what the tuner chose."""
        if self._engine is None:
            return "torch's own loader runs it." if self._is_torchs else "Nothing has been delivered yet."
        return explain(self._engine.report(), [self._path])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engine": None, "_order": None, "_latest": None, "_in_workers": None}
