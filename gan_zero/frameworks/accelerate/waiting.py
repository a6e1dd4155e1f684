"""accelerate's calls that wait for the other ranks. A rank serves those that read alone before it enters one."""

import contextlib
from collections.abc import Iterator
from typing import Any

import accelerate
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
from torch import Tensor

from gan_zero.frameworks.serving import serve_readers, serving_first


class Waiting(accelerate.Accelerator):
    """Has each collective of accelerate's begin with `serve_readers`."""

    wait_for_everyone = serving_first(accelerate.Accelerator.wait_for_everyone)
    gather = serving_first(accelerate.Accelerator.gather)
    reduce = serving_first(accelerate.Accelerator.reduce)
    pad_across_processes = serving_first(accelerate.Accelerator.pad_across_processes)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        if use_gather_object or not isinstance(input_data, Tensor):  # A tensor goes through `gather`.
            serve_readers()
        return super().gather_for_metrics(input_data, use_gather_object)

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._going_first(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return self._going_first(self.is_local_main_process)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        return _serving(super().prepare_data_loader(*args, **kwargs))

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        return _serving(super().skip_first_batches(dataloader, num_batches))

    @contextlib.contextmanager
    def _going_first(self, is_first: bool) -> Iterator[None]:
        if not is_first:
            self.wait_for_everyone()
        yield
        if is_first:
            self.wait_for_everyone()


class _Shard(DataLoaderShard):
    """accelerate's usual loader, which broadcasts rank 0's random state at the start of each epoch."""

    def __iter__(self) -> Iterator[Any]:
        if self.rng_types:
            serve_readers()
        yield from super().__iter__()


class _Dispatcher(DataLoaderDispatcher):
    """accelerate's loader for `dispatch_batches`, which broadcasts each batch."""

    def __iter__(self) -> Iterator[Any]:
        serve_readers()
        for batch in super().__iter__():
            yield batch
            serve_readers()


def _serving(loader: Any) -> Any:
    """Give a loader of accelerate's our subclass. accelerate builds it itself, and hides `__class__` by a property."""
    if (subclass := {DataLoaderShard: _Shard, DataLoaderDispatcher: _Dispatcher}.get(type(loader))) is not None:
        vars(object)["__class__"].__set__(loader, subclass)
    return loader
