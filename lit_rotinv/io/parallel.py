"""Ordered maps over thread pools."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from tqdm import tqdm

from lit_rotinv.errors import InputError, raise_all

READER_COUNT = min(8, os.cpu_count() or 1)


def map_ordered[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int
) -> Iterator[Result]:
    """Apply `function` on `worker_count` threads, with a bounded number of pending results."""
    pool = ThreadPoolExecutor(worker_count)
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def try_each[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> Iterator[Result | InputError]:
    """Yield `function(item)`, or the `InputError` that it raises, with a progress bar."""

    def try_item(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return error

    results = map_ordered(try_item, items, READER_COUNT)
    yield from tqdm(results, description, len(items), leave=False, delay=1, disable=None)


def read_all[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], description: str
) -> list[Result]:
    """Return `function(item)` for each item, or raise one `InputError` with all failures."""
    results = list(try_each(function, items, description))
    raise_all([str(result) for result in results if isinstance(result, InputError)])
    return [result for result in results if not isinstance(result, InputError)]
