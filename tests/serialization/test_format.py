import math
import struct

import pytest
import torch
from etbackend.partitioners import SamplePartitioner
from quantization import npus
from serialization.golden import IMAGE, assert_version_2_runs, version_3
from support import ROOT, Model, delegates, load, weight

import etbackend
from etbackend import EtBackendError, serialization
from etbackend.backend import Dim, Graph, Node, Value, Weights
from etbackend.backend.weights import WeightStore
from etbackend.numerics import decibels
from etbackend.quantization import INT8, INT16
from etbackend.sample import SampleBackend
from etbackend.serialization import format, writer
from etbackend.serialization import graph_generated as fb
from etbackend.serialization.__main__ import bindings

X = torch.arange(8.0).view(2, 4)


@pytest.fixture(scope="module")
def lowered():
    return etbackend.lower(Model(lambda m, x: x * m.w, w=weight(4)), (X,), SamplePartitioner())


@pytest.fixture(scope="module")
def blob(lowered):
    return delegates(lowered)[0].processed_bytes


def test_the_generated_code_is_current():
    generated = (ROOT / "etbackend/serialization/graph_generated.py").read_text()
    assert generated == bindings(), "Run: python -m etbackend.serialization"


def test_every_kind_of_argument_survives():
    x = Value("x", torch.bfloat16, (Dim("2*s0", 8), 3), (1, 0))
    size, y = Value("n", torch.int64, is_scalar=True), Value("y", torch.bool)
    plain = [None, True, -(2**63), -0.0, -math.inf, 1j, "é", [1, 2.0], [], torch.int8]
    plain += [torch.channels_last, torch.strided, torch.device("cpu")]
    args = {f"a{index}": item for index, item in enumerate([*plain, [x, None, size]])}
    graph = Graph((Node("my.op.default", args, (y,), "name", "a.b"),), (x, size), (y,))
    read = serialization.read(serialization.write(graph))
    *got, tensors = read.nodes[0].args.values()
    assert repr(got) == repr(plain) and tensors == [read.inputs[0], None, read.inputs[1]]
    assert (str(read), read.inputs[0].dim_order) == (str(graph), (1, 0))
    assert read.inputs[1].is_scalar and read.nodes[0].label == "a.b/name"


def test_every_truncation_and_every_flipped_byte_is_refused(blob):
    damaged = [blob[:length] for length in range(len(blob))]
    damaged += [blob[:i] + bytes([blob[i] ^ 0x10]) + blob[i + 1 :] for i in range(len(blob))]
    for data in damaged:
        with pytest.raises(EtBackendError, match=r"truncated or corrupt|identifier"):
            serialization.read(data)


def test_a_newer_blob_and_a_missing_weight(blob, monkeypatch):
    with pytest.raises(EtBackendError, match=r"Cannot load 'w'.*data_path"):
        serialization.read(blob, Weights(lambda key: None))
    with monkeypatch.context() as patch:
        patch.setattr(format, "FIRST_VERSION", format.VERSION + 1)
        newer = serialization.write(Graph((), (), ()))
    with pytest.raises(EtBackendError, match="newer than this release"):
        serialization.read(newer)
    with pytest.raises(EtBackendError, match="out of range"):
        serialization.read(writer.seal(struct.pack("<I", 1 << 30) + blob[4:-4]))


def test_damage_is_reported_through_the_runtime(lowered, blob):
    pte = lowered.to_executorch().buffer.replace(blob, blob[:-9] + b"?" + blob[-8:])
    with pytest.raises(EtBackendError, match="checksum"):
        load(pte)


@pytest.mark.parametrize("name", ["os.system", "aten.from_file.default", "aten.__class__.mro"])
def test_a_blob_can_name_only_the_samples_operators(name):
    result = Value("y", torch.float32)
    graph = Graph((Node(name, {}, (result,)),), (), (result,), weights=WeightStore())
    with pytest.raises(EtBackendError, match="not one of the backend's operators"):
        SampleBackend().load(serialization.write(graph), Weights(lambda key: None))


def test_the_golden_file_of_version_2_runs():
    etbackend.runtime.register(SampleBackend())
    assert_version_2_runs()


def test_the_golden_file_of_version_1_runs():
    etbackend.runtime.register(SampleBackend())
    golden = ROOT / "tests/golden"
    program = etbackend.runtime.load(golden / "v1.pte", data_path=golden / "v1.ptd")
    # It returns relu(x @ w) + total, after adding one to total, which starts at ten.
    want = (X @ (torch.arange(12.0).view(4, 3) - 6)).relu()
    torch.testing.assert_close([program(X), program(X[:1])], [want + 11, want[:1] + 12])


def test_the_golden_file_of_version_3_runs():
    etbackend.runtime.register(npus.with_tables())
    got = etbackend.runtime.load(ROOT / "tests/golden/v3.pte")(IMAGE)
    assert decibels(got, version_3()(IMAGE)) > 30


@pytest.fixture(scope="module")
def in_integers():
    return npus.deployed(npus.with_tables(), version_3(), [(IMAGE,)], {"": INT8, "head": INT16})


def test_integer_nodes_survive(in_integers):
    blob = delegates(in_integers.lowered)[0].processed_bytes

    def described(node):
        scales = [value.quantization for value in (*node.inputs, *node.outputs)]
        return node.op, node.scheme, node.channels_last, scales

    read = serialization.read(blob).nodes
    assert list(map(described, read)) == list(map(described, in_integers.nodes))
    assert {INT8, INT16, INT16.reading(INT8)} <= {node.scheme for node in read}
    assert fb.Graph.GetRootAs(blob).Version() == 3


def test_damage_behind_a_good_checksum_is_a_clear_error(in_integers):
    blob, refused = delegates(in_integers.lowered)[0].processed_bytes[:-4], 0
    for place in range(8, len(blob), 7):
        damaged = blob[:place] + bytes([blob[place] ^ 0x81]) + blob[place + 1 :]
        try:
            serialization.read(writer.seal(damaged))
        except EtBackendError:
            refused += 1
    assert refused > 100
