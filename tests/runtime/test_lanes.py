import mmap
from dataclasses import replace
from pathlib import Path

import numpy as np

from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.backends.onnxruntime.lanes import LaneCache, Lanes
from lazyllm_runtime.bundle import Bundle


def resident_bytes(array):
    """From the page table, in which the top bit of an entry says that the page is present."""
    with Path("/proc/self/pagemap").open("rb", buffering=0) as table:
        table.seek(array.ctypes.data // mmap.PAGESIZE * 8)
        entries = np.frombuffer(table.read(array.nbytes // mmap.PAGESIZE * 8), np.uint64)
    return mmap.PAGESIZE * int((entries >> 63).sum())


def test_lanes_keep_their_content_as_they_grow_and_hold_only_the_pages_that_are_filled(bundle):
    manifest = Bundle(bundle).manifest
    lanes = Lanes(CacheRows(replace(manifest, shape=replace(manifest.shape, max_context=2**20))))
    slots_a_page, caches = mmap.PAGESIZE // (16 * 4), []
    for number, pages in enumerate([2, 1, 50], 1):
        caches.append((cache := LaneCache(Memory(), lanes), pages * slots_a_page))
        cache.grow(range(1), pages * slots_a_page)
        for array in cache.pair(0):
            array[:, :, : pages * slots_a_page] = number
    for number, (cache, slots) in enumerate(caches, 1):
        assert all((array[:, :, :slots] == number).all() for array in cache.pair(0))
    assert resident_bytes(lanes._layers[0].arrays) == 53 * 2 * 2 * mmap.PAGESIZE
    assert resident_bytes(lanes._layers[1].arrays) == 0
    caches[2][0].release()
    assert resident_bytes(lanes._layers[0].arrays) == 3 * 2 * 2 * mmap.PAGESIZE
