"""Says which boxes meet which, in far less space than the list of pairs.

A thousand rows meet a thousand columns in a million pairs, but "every row meets the group of all columns" is short.
The groups are the nodes of k-d trees over the boxes' corners. A search stops at a node that it misses altogether, or
whose every box it meets. Trees are built and searched a level at a time, for all boxes at once, with NumPy.
"""

import numpy as np

from taskgraph.inference.boxes import Boxes, Flags, Ints

_SMALLEST_GROUP = 8  # naming fewer boxes one by one costs no more, and gives fewer needless edges
_BATCH = 2048  # searches made together: enough to hide NumPy's overhead, few enough to stay in cache


class Forest:
    """Node `i` holds the boxes `order[begin[i]:end[i]]`. Written boxes, and each common shape, have their own tree."""

    def __init__(self, boxes: Boxes, written: Flags) -> None:
        count = len(written)
        # With ranks for coordinates, axes in bytes and in rows compare fairly. With the high corner negated, two
        # boxes meet when every coordinate of one is below the matching entry in the other's `_limits`.
        ranks = np.array(
            [np.unique(np.concatenate(ends), return_inverse=True)[1] for ends in zip(*boxes[:2], strict=True)], np.int32
        )
        corners = np.concatenate([ranks[:, :count], -ranks[:, count:]])
        self._limits = np.concatenate([ranks[:, count:], -ranks[:, :count]])
        self._exact, self._written = boxes.exact, written

        common = np.bincount(boxes.shape)[boxes.shape] * 8 >= count
        tree = np.where(common, boxes.shape + 1, 0) * 2 + written
        order = np.argsort(tree, kind="stable")
        _, begin, size = np.unique(tree[order], return_index=True, return_counts=True)
        self._root_written = written[order[begin]]
        levels, nodes = [], 0
        while len(begin):
            offsets = size.cumsum() - size
            owner = np.repeat(np.arange(len(begin)), size)
            places = np.arange(len(owner)) + (begin - offsets)[owner]
            members = order[places]
            points = corners.take(members, axis=1)
            least, most = np.minimum.reduceat(points, offsets, axis=1), np.maximum.reduceat(points, offsets, axis=1)
            along = corners[(most - least).argmax(axis=0)[owner], members]
            order[places] = members[np.argsort(owner * (4 * count + 1) + along, kind="stable")]
            whole = np.logical_and.reduceat(boxes.exact[members], offsets) & (size >= _SMALLEST_GROUP)
            split = size > 1
            nodes += len(begin)
            child = np.where(split, nodes + 2 * (split.cumsum() - 1), -1)
            levels.append((begin, begin + size, child, whole, least, most))
            begin, size = begin[split], size[split]
            half = size // 2
            begin, size = np.stack([begin, begin + half], 1).ravel(), np.stack([half, size - half], 1).ravel()
        self.order: Ints = order
        self.begin, self.end, self._child, self._whole, self._least, self._most = (
            np.concatenate(column, axis=-1) for column in zip(*levels, strict=True)
        )

    def meetings(self) -> tuple[Ints, Ints]:
        """Pairs of a box and a node, all of whose boxes it meets. Two boxes that nobody writes needn't be paired.

        A node of several boxes is given only where it and the box are exact.
        """
        found = [self._search(self.order[i : i + _BATCH]) for i in range(0, len(self.order), _BATCH)]
        return np.concatenate([box for box, _ in found]), np.concatenate([node for _, node in found])

    def _search(self, batch: Ints) -> tuple[Ints, Ints]:
        box, node = np.nonzero(self._written[batch, None] | self._root_written)
        box = batch[box]
        boxes, nodes = [box[:0]], [node[:0]]
        while len(box):
            limits = self._limits.take(box, axis=1)
            some = (self._least.take(node, axis=1) < limits).all(axis=0)
            every = (self._most.take(node, axis=1) < limits).all(axis=0)
            child = self._child[node]
            done = every & ((child < 0) | (self._whole[node] & self._exact[box]))
            boxes.append(box[done])
            nodes.append(node[done])
            deeper = some & ~done
            box, child = box[deeper], child[deeper]
            box, node = np.concatenate([box, box]), np.concatenate([child, child + 1])
        return np.concatenate(boxes), np.concatenate(nodes)
