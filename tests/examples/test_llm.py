import re
import sys

import pytest
import torch
from speed import script
from support import ROOT

import etbackend
from etbackend.diagnostics import inspect
from etbackend.sample import SampleBackend

sys.path.append(str(ROOT / "examples"))


@pytest.mark.slow
@pytest.mark.once
def test_a_tiny_llama_generates_pytorchs_tokens_until_its_cache_is_full(tmp_path):
    import llm
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 300, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=299)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    decoder, prompt = llm.quantized(tmp_path, context=16), [5, 80, 7, 123, 9, 44]
    llm.export(decoder, path := tmp_path / "llm.pte")
    etbackend.runtime.register(SampleBackend())
    program = etbackend.runtime.load(path)
    assert program["get_max_seq_len"]() == program["get_max_context_len"]()  # No sliding window.
    got = list(llm.generate(program, prompt, 100))
    with torch.no_grad():
        for count, token in enumerate(got):
            seen = torch.tensor([prompt + got[:count]])
            assert decoder(seen, torch.arange(seen.shape[1])).argmax() == token
    assert len(prompt + got) == 17 and len(set(got)) > 3
    report = str(inspect(path))
    assert "delegate 1" not in report and "key_cache" not in report.partition("delegate 0")[0]


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_smollm_answers(tmp_path):
    done = script(ROOT / "examples/llm.py", "--tokens", 12, cwd=tmp_path)
    assert "Paris" in done.stdout, done.stderr
    assert float(re.search(r"is (\S+) MiB", done.stderr)[1]) < 0.145 * 513


@pytest.mark.slow
def test_a_tiny_llama_answers_on_the_npu_until_its_cache_is_full(tmp_path, monkeypatch):
    import npu_llm
    import transformers

    monkeypatch.setattr(npu_llm.Npu, "id", "AnyChip")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 60, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2, eos_token_id=60)
    model, texts = transformers.LlamaForCausalLM(config).eval(), torch.randint(60, (4, 12))
    npu_llm.export(model, texts.tolist(), 12, 4, path := tmp_path / "llm.pte")
    report = str(inspect(path))
    assert "delegate 1" not in report and "cumulative" not in report and "_cache" not in report
    etbackend.runtime.register(npu_llm.Npu())
    program, regrets = etbackend.runtime.load(path), []
    for length in (1, 4, 6, 11, 12):  # All but 4 and 12 end in a chunk that is padded.
        prompt = texts[0, :length].tolist()
        got = list(npu_llm.generate(program, prompt, 100))
        assert len(prompt + got) == 13
        with torch.no_grad():
            logits = model(torch.tensor([prompt + got[:-1]])).logits[0, length - 1 :]
        regrets += ((logits.amax(1) - logits[range(len(got)), got]) / logits.std(1)).tolist()
    assert max(regrets) < 0.5  # A token that was chosen blindly would be about 2.3 below the best.
    with pytest.raises(ValueError, match="13 tokens"):
        next(npu_llm.generate(program, [1] * 13, 1))


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_smollm_answers_on_the_npu(tmp_path):
    done = script(ROOT / "examples/npu_llm.py", "--tokens", 12, cwd=tmp_path)
    assert "Paris" in done.stdout, done.stderr
