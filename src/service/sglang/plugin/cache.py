"""Moves state between SGLang's prefix cache and bytes, on the scheduler's thread.

A piece is the tensors of a pool's `get_cpu_copy`, one after the other. Its shapes come from the
running pool, so stored bytes cannot misdescribe themselves.
"""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from operator import itemgetter
from typing import TypeAlias

import sglang
import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache import memory_pool as pools
from sglang.srt.mem_cache.base_prefix_cache import InsertParams, MatchPrefixParams, MatchResult
from sglang.srt.mem_cache.kv.alloc.demand import KVDemand
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

# What a pool gives and takes.
Copy: TypeAlias = "torch.Tensor | Sequence[Copy]"


class Cache:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.tree = scheduler.tree_cache
        self.allocator = scheduler.token_to_kv_pool_allocator
        pool = self.allocator.get_kvcache()
        is_hybrid = type(pool) is pools.HybridLinearKVPool
        self.rows = pool.full_kv_pool if is_hybrid else pool
        self.mamba = pool.mamba_pool if is_hybrid else None
        if obstacle := self.find_obstacle():
            raise NotImplementedError(obstacle)
        padding = torch.zeros(1, dtype=torch.int64, device=self.allocator.device)
        self.row_sample = self.rows.get_cpu_copy(padding)
        self.checkpoint_sample = self.mamba.get_cpu_copy(padding) if self.mamba else []

    def find_obstacle(self) -> str | None:
        settings = self.scheduler.server_args
        tree = self.tree
        if (ranks := settings.tp_size * settings.pp_size * settings.dp_size) > 1:
            return f"it knows one rank, and SGLang has {ranks}"
        if tree.disable:
            return "SGLang's prefix cache is off"
        if type(self.rows) not in (pools.MHATokenToKVPool, pools.MLATokenToKVPool):
            return f"it does not know SGLang's {type(self.rows).__name__}"
        if self.rows.layer_num == 0:
            return "it does not know a model without attention"
        if type(tree) is not UnifiedRadixCache or tree.cache_controller or tree.linker:
            return "it does not know this prefix cache, or the storage behind it"
        if settings.enable_unified_memory:
            return "it does not know unified memory"
        if not self.scheduler.spec_algorithm.is_none() or settings.disaggregation_mode != "null":
            return "it does not know speculative decoding or disaggregation"
        known = {ComponentType.FULL, ComponentType.MAMBA} if self.mamba else {ComponentType.FULL}
        if set(tree.components) != known:
            return "it does not know the parts of this model's cache"
        if self.mamba and tree.components[ComponentType.MAMBA].quantizes_checkpoints:
            return "it does not know quantised Mamba checkpoints"
        return None

    def describe(self) -> dict[str, object]:
        def planes(sample: Copy) -> list[tuple[str, int]]:
            return [(str(tensor.dtype), tensor.nbytes) for tensor in tensors(sample)]

        shapes = [list(it.shape) for it in tensors([self.row_sample, self.checkpoint_sample])]
        layout = [type(self.rows).__name__, self.tree.page_size, shapes]
        layout += planes(self.checkpoint_sample)
        return {
            "weights": self.hash_model(),
            "cache_type": str(self.rows.dtype),
            "layout": f"SGLang {sglang.__version__} {hash_json(layout)[:16]}",
            "page_tokens": self.tree.page_size,
            "row_planes": planes(self.row_sample),
            "checkpoint_planes": planes(self.checkpoint_sample),
        }

    def hash_model(self) -> str:
        """Of the weights as they were loaded, since their files do not tell what became of them."""
        weights = self.scheduler.tp_worker.model_runner.model.state_dict()
        with ThreadPoolExecutor(4) as threads:
            digests = list(threads.map(hash_tensor, weights.values()))
        config = self.scheduler.model_config.hf_config.to_dict()
        return hash_json([list(weights), digests, without_origin(config)])

    def match(self, tokens: list[int], salt: str | None) -> MatchResult:
        return self.tree.match_prefix(MatchPrefixParams(key=self.key(tokens, salt)))

    def key(self, tokens: list[int], salt: str | None) -> RadixKey:
        return RadixKey(array("q", tokens), cache_salt=salt).page_aligned(self.tree.page_size)

    def held(self, tokens: list[int], salt: str | None) -> int:
        """How many of these tokens a request would not have to compute."""
        return int(self.match(tokens, salt).device_prefix_len)

    def take(
        self, tokens: list[int], salt: str | None, start: int, step: int
    ) -> tuple[list[int], list[memoryview]]:
        """What is held beyond `start`: the ends of its spans, and their pieces and a checkpoint."""
        match = self.match(tokens, salt)
        node, held = match.last_device_node, match.device_prefix_len
        if held <= start:
            return [], []
        ends = [*range(start - start % step + step, held, step), held]
        places = self.tree.path_device_indices(node)
        pieces = [pack(self.rows.get_cpu_copy(places[a:b])) for a, b in pairwise([start, *ends])]
        if self.mamba:
            slot = self.tree.tree_core.get_component_device_value(node, ComponentType.MAMBA)
            pieces.append(pack(self.mamba.get_cpu_copy(slot)))
        return ends, pieces

    def put(
        self, tokens: list[int], salt: str | None, bounds: list[int], pieces: list[bytearray]
    ) -> None:
        """Adds the spans between `bounds`, and a checkpoint, as far as `tokens` go. If what lay
        before them is gone, or there is no room, it adds nothing."""
        key = self.key(tokens, salt)
        match = self.match(tokens, salt)
        held = match.device_prefix_len
        if not bounds[0] <= held < len(key):
            return
        lock = self.tree.lock(match.last_device_node)
        try:
            demand = KVDemand(full_tokens=len(key) - held, state_slots=1 if self.mamba else 0)
            self.tree.evict_for_alloc(demand)
            self.insert(key, match, bounds, pieces)
        finally:
            self.tree.unlock(lock)

    def insert(
        self, key: RadixKey, match: MatchResult, bounds: list[int], pieces: list[bytearray]
    ) -> None:
        held = match.device_prefix_len
        fresh = self.allocator.alloc(len(key) - held)
        if fresh is None:
            return
        slot = self.allocator.state_slots.alloc(1) if self.mamba else None
        if self.mamba and slot is None:
            self.allocator.free(fresh)
            return
        places = torch.cat([self.tree.path_device_indices(match.last_device_node), fresh])
        for (start, end), piece in zip(pairwise(bounds), pieces, strict=False):
            first, last = max(start, held), min(end, len(key))
            if first < last:
                rows = unpack(piece, self.row_sample, end - start)
                wanted = slice(first - start, last - start)
                self.rows.load_cpu_copy(each(rows, itemgetter(wanted)), places[first:last])
        if self.mamba:
            self.mamba.load_cpu_copy(unpack(pieces[-1], self.checkpoint_sample, 1), slot)
        # The tree takes the places over, and frees those whose rows it has already.
        self.tree.insert(
            InsertParams(key=key, value=places, mamba_value=slot, prev_prefix_len=held)
        )


def tensors(nested: Copy) -> Iterator[torch.Tensor]:
    if isinstance(nested, torch.Tensor):
        yield nested
    else:
        for part in nested:
            yield from tensors(part)


def each(nested: Copy, change: Callable[[torch.Tensor], torch.Tensor]) -> Copy:
    if isinstance(nested, torch.Tensor):
        return change(nested)
    return [each(part, change) for part in nested]


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def pack(copy: Copy) -> memoryview:
    return memoryview(torch.cat([as_bytes(tensor) for tensor in tensors(copy)]).numpy())


def unpack(piece: bytearray, sample: Copy, count: int) -> Copy:
    """Gives it the form of `sample`, with `count` times its first dimension."""
    whole = torch.frombuffer(piece, dtype=torch.uint8)
    parts = iter(whole.split([tensor.nbytes * count for tensor in tensors(sample)]))

    def shaped(like: torch.Tensor) -> torch.Tensor:
        return next(parts).view(like.dtype).reshape(like.shape[0] * count, *like.shape[1:])

    return each(sample, shaped)


def without_origin(config: object) -> object:
    """A model is the same wherever it lies."""
    if not isinstance(config, dict):
        return config
    origin = ("_name_or_path", "transformers_version")
    return {str(name): without_origin(it) for name, it in config.items() if name not in origin}


def hash_tensor(tensor: torch.Tensor) -> str:
    return hashlib.sha256(as_bytes(tensor.cpu()).numpy()).hexdigest()


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
