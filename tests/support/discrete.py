"""A discrete card without one: `meta` tensors stand for its memory, and hidden CPU tensors hold their values.

Its stream is as late as a stream may be. A non-blocking copy completes only when something waits for it, or `lag`
events later, and pinned memory starts as NaN.
"""

import weakref
from collections import deque

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from support.arc import SimulatedArc

aten = torch.ops.aten
CARD, RAM = torch.device("meta"), torch.device("cpu")


class LateCard(SimulatedArc):
    """Also stands for `torch.xpu`, with its events, its stream and its cache."""

    def __init__(self, lag):
        super().__init__(device="meta")
        self.lag, self.values, self.pinned = lag, weakref.WeakKeyDictionary(), weakref.WeakSet()
        self.pending, self.recorded, self.completed = deque(), 0, 0
        self.copies, self.most_pinned = {"up": 0, "down": 0}, 0

    def memory_stats_as_nested_dict(self, device):
        return {}

    def empty_cache(self):
        pass

    def current_stream(self, device):
        return self

    def Event(self):
        return _Event()

    def complete(self, event):
        self.completed = max(self.completed, event)
        while self.pending and self.pending[0][0] < self.completed:
            self.pending.popleft()[1]()

    def run(self, func, args, kwargs):
        if kwargs.get("pin_memory"):
            pinned = func(*args, **{**kwargs, "pin_memory": False}).fill_(torch.nan)
            self.pinned.add(pinned.untyped_storage())
            self.most_pinned = max(self.most_pinned, sum(storage.nbytes() for storage in self.pinned))
            return pinned
        if func is aten.copy_.default and args[0].device != args[1].device and args[2:] == (True,):
            return self.copy_later(*args[:2])
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        place = kwargs.get("device") or (CARD if any(x.is_meta for x in tensors) else RAM)
        if func.is_view or (place == RAM and not any(x.is_meta for x in tensors)):
            return func(*args, **kwargs)
        real = {id(x): self.value(x) for x in tensors}
        args, kwargs = tree_map_only(torch.Tensor, lambda x: real[id(x)], (args, kwargs))
        result = func(*args, **(kwargs | {"device": RAM} if "device" in kwargs else kwargs))
        given = {id(real[id(x)]): x for x in tensors}
        own = self.on_card if place == CARD else lambda x: x
        return tree_map_only(torch.Tensor, lambda x: given[id(x)] if id(x) in given else own(x), result)

    def copy_later(self, target, source):
        assert (source if target.is_meta else target).untyped_storage() in self.pinned
        sent = self.value(source).clone()

        def check_unchanged():
            assert torch.equal(source, sent)

        if target.is_meta:  # the card's own work comes after it in the stream
            self.value(target).copy_(sent)
        self.pending.append((self.recorded, check_unchanged if target.is_meta else lambda: target.copy_(sent)))
        self.copies["up" if target.is_meta else "down"] += 1
        return target

    def value(self, x):
        return _over(self.values[x.untyped_storage()], x) if x.is_meta else x

    def on_card(self, x):
        storage = torch.UntypedStorage(x.untyped_storage().nbytes(), device=CARD)
        self.values[storage] = x.untyped_storage()
        return _over(storage, x)


class _Event:
    def record(self, card):
        card.recorded += 1
        self.card, self.number = card, card.recorded
        card.complete(self.number - card.lag)

    def query(self):
        return self.number <= self.card.completed

    def synchronize(self):
        self.card.complete(self.number)


def _over(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())
