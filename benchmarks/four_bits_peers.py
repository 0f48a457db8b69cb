"""Gives a Llama-shaped model to the peers of four_bits.py, in the way that their users do."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from executorch.exir._serialize._program import deserialize_pte_binary
from torch import Tensor

# Each module's name in transformers, and then in ExecuTorch's Llama and in a GGUF file.
NAMES = {
    "embed_tokens": ("tok_embeddings", "token_embd"),
    "input_layernorm": ("attention_norm", "attn_norm"),
    "q_proj": ("attention.wq", "attn_q"),
    "k_proj": ("attention.wk", "attn_k"),
    "v_proj": ("attention.wv", "attn_v"),
    "o_proj": ("attention.wo", "attn_output"),
    "post_attention_layernorm": ("ffn_norm", "ffn_norm"),
    "gate_proj": ("feed_forward.w1", "ffn_gate"),
    "down_proj": ("feed_forward.w2", "ffn_down"),
    "up_proj": ("feed_forward.w3", "ffn_up"),
    "norm": ("norm", "output_norm"),
    "lm_head": ("output", "output"),
}
OPERATORS = "llama::custom_sdpa", "llama::update_cache", "quantized_decomposed::embedding_4bit"
TOOLS = "llama-bench", "llama-quantize", "llama-debug"


def weights(model: Any, *, for_gguf: bool) -> dict[str, Tensor]:
    """Return the weights under a peer's names. Both peers rotate neighbours, and not halves."""
    renamed = {}
    for name, weight in model.state_dict().items():
        module = name.split(".")[-2]
        if module in ("q_proj", "k_proj"):
            halves = weight.unflatten(0, (-1, 2, model.config.head_dim // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        layer = [f"{'blk' if for_gguf else 'layers'}.{n}" for n in re.findall(r"\d+", name)]
        renamed[".".join([*layer, NAMES[module][for_gguf], "weight"])] = weight
    return renamed


def export_xnnpack(model: Any, context: int, path: Path) -> None:
    """Run ExecuTorch's exporter with the options of its llama_xnnpack.yaml, in groups of 32."""
    from executorch.examples.models.llama.export_llama_lib import export_llama
    from executorch.extension.llm.export.config.llm_config import LlmConfig, ModelType

    shape, config = model.config, LlmConfig()
    params = {
        "dim": shape.hidden_size,
        "hidden_dim": shape.intermediate_size,
        "n_layers": shape.num_hidden_layers,
        "n_heads": shape.num_attention_heads,
        "n_kv_heads": shape.num_key_value_heads,
        "vocab_size": shape.vocab_size,
        "norm_eps": shape.rms_norm_eps,
        "rope_theta": shape.rope_parameters["rope_theta"],
    }
    config.base.model_class = ModelType.smollm2
    config.model.use_kv_cache = config.model.use_sdpa_with_kv_cache = True
    config.quantization.qmode, config.quantization.group_size = "8da4w", 32
    config.quantization.embedding_quantize = "4,32"
    config.quantization.use_hqq = False  # So that it rounds the weights as the example does.
    config.backend.xnnpack.enabled = config.backend.xnnpack.extended_ops = True
    config.export.max_seq_length = config.export.max_context_length = context
    config.export.output_name = str(path)
    with tempfile.TemporaryDirectory() as folder:
        config.base.checkpoint, config.base.params = f"{folder}/model.pth", f"{folder}/model.json"
        torch.save(weights(model, for_gguf=False), config.base.checkpoint)
        Path(config.base.params).write_text(json.dumps(params))
        export_llama(config)


def register_kernels() -> None:
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.kernels.quantized  # noqa: F401


def count_operators(path: Path) -> dict[str, int]:
    """Return how often the program calls each of OPERATORS."""
    plans = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    plan = next(plan for plan in plans if plan.name == "forward")
    steps = [step.instr_args for step in plan.chains[0].instructions]
    called = [plan.operators[step.op_index].name for step in steps if hasattr(step, "op_index")]
    return {name: called.count(name) for name in OPERATORS}


def write_gguf(model: Any, path: Path) -> None:
    """Write the model in float32, with SmolLM2's kind of tokenizer."""
    import gguf

    shape, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
    writer.add_rope_freq_base(shape.rope_parameters["rope_theta"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(shape.vocab_size)))
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    for name, weight in weights(model, for_gguf=True).items():
        if name != "output.weight" or not shape.tie_word_embeddings:
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaCpp:
    """The programs of llama.cpp in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(self, tool: str, *args: object) -> subprocess.CompletedProcess[str]:
        command = [self.folder / tool, *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise SystemExit(f"{tool} failed:\n{done.stderr[-2000:]}")
        return done

    def quantize(self, source: Path, path: Path) -> None:
        # Without --pure the embedding and the head would have more bits than the others' do.
        self.run("llama-quantize", "--pure", source, path, "Q4_0", 1)

    def features(self, path: Path) -> list[str]:
        """Return what the build uses of the processor, such as AVX2."""
        log = self.run("llama-debug", "-m", path, "-t", 1, "-c", 256, "-p", "A", "-v").stderr
        return re.findall(r"(\w+) = 1 \|", "".join(re.findall(r"CPU : .*", log)))

    def logits(self, path: Path, text: str) -> Tensor:
        """Return the scores of the token after the text."""
        with tempfile.TemporaryDirectory() as folder:
            options = "-t", 1, "-c", 256, "--no-warmup", "--save-logits", "--logits-output-dir"
            self.run("llama-debug", "-m", path, "-p", text, *options, folder)
            return torch.from_numpy(np.fromfile(f"{folder}/llamacpp-{path.stem}.bin", np.float32))

    def times(self, path: Path, threads: int, prefill: int, decoded: int) -> dict[Any, float]:
        """Return the milliseconds of one call, by (is a prefill, has flash attention)."""
        common = "-m", path, "-t", threads, "-ngl", 0, "-fa", "0,1", "-r", 1, "-o", "json"
        taken = {}
        for test in ("-p", prefill, "-n", 0), ("-p", 0, "-n", decoded, "-d", prefill):
            for found in json.loads(self.run("llama-bench", *common, *test).stdout):
                key = found["n_prompt"] > 0, found["flash_attn"]
                taken[key] = found["avg_ns"] / 1e6 / (found["n_gen"] or 1)
        return taken
