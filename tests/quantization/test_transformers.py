"""Unmodified transformers are one delegate of the example's NPU, and give their own answers."""

import pytest
import torch
from quantization import npus
from quantization.npus import closeness, deployed
from support import ROOT, Model

from etbackend._loading import import_file
from etbackend.quantization import INT16

pytestmark = [pytest.mark.slow, pytest.mark.once]
hf = pytest.importorskip("transformers")

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 64, "use_cache": False}
NETS = {
    "bert": lambda: hf.BertModel(hf.BertConfig(**SIZES)),
    "eager gpt2": lambda: hf.GPT2Model(hf.GPT2Config(**SIZES, attn_implementation="eager")),
    "llama": lambda: hf.LlamaModel(hf.LlamaConfig(**SIZES, num_key_value_heads=2)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(**SIZES, d_kv=8, d_ff=64)),
}


@pytest.mark.parametrize("name", NETS)
def test_it_is_one_delegate_with_padding_on_either_side(name):
    net = NETS[name]()
    for each in net.parameters():
        each.data += torch.randn_like(each) * 0.15
    model = Model(lambda m, tokens, mask: m.net(tokens, attention_mask=mask)[0], net=net)
    tokens, places = torch.randint(50, (8, 1, 12)), torch.arange(12)[None]
    masks = (places < 9).long(), (places >= 4).long()
    run = deployed(npus.with_tables(), model, [(x, mask) for x in tokens for mask in masks])
    assert len(run.graphs) == 1 and not {"_softmax", "bmm", "rsqrt", "embedding"} & set(run.host)
    assert closeness(run, model, [(x, mask) for x in tokens[:2] for mask in masks]) > 30


@pytest.mark.pretrained
def test_minilm_with_interpolated_tables():
    benchmark = import_file(ROOT / "benchmarks/attention.py")
    found = benchmark.measure(benchmark.MINILM, npus.with_tables(interpolates_tables=True), INT16)
    assert found["delegates"] == 1 and found["dB"] > 27
