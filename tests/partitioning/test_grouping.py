import graphlib
import random

import pytest

from etbackend._ir.grouping import group

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("seed", range(100))
def test_groups_cover_what_is_taken_and_form_no_cycle(seed):
    rng = random.Random(seed)
    order = range(rng.randint(2, 60))
    readers = {n: rng.sample(order[n + 1 :], min(rng.randint(1, 3), order[-1] - n)) for n in order}
    taken = {node for node in order if rng.random() < 0.7}
    groups = group(order, readers.get, taken, {})
    assert sorted(node for nodes in groups for node in nodes) == sorted(taken)

    place = {node: nodes[0] for nodes in groups for node in nodes}
    contracted = graphlib.TopologicalSorter()
    for node, reader in ((n, reader) for n in order for reader in readers[n]):
        if place.get(node, node) != place.get(reader, reader):
            contracted.add(place.get(reader, reader), place.get(node, node))
    contracted.prepare()  # Raises on a cycle.


def test_each_node_is_asked_for_its_readers_once():
    asked = []

    def readers(node):
        asked.append(node)
        return [node + 1] if node < 9999 else []

    assert len(group(range(10_000), readers, set(range(0, 10_000, 2)), {})) == 5000
    assert len(asked) == 10_000


def test_a_node_joins_the_partition_that_reads_it():
    readers = {"weight": ["late"], "early": ["host"], "host": ["late"], "late": []}
    groups = group(list(readers), readers.get, {"weight", "early", "late"}, {})
    assert groups == [["early"], ["weight", "late"]]
