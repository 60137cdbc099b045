"""Tiny embedding and reranking models, and llama.cpp's vectors for them."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from support import llama, tiny

TEXT = "The router sends each token to three of twelve experts, and 47 quiet foxes jump over the lazy dog."
_OPTIONS = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "--embd-normalize", -1, "--no-escape")
_OPTIONS += ("-t", 1, "-c", 256, "-b", 256, "--fit", "off", "--no-warmup")
_SIZES = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "num_hidden_layers": 2}
_BERT = {**_SIZES, "max_position_embeddings": 150, "layer_norm_eps": 1e-3, "type_vocab_size": 3}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-3}
CONFIGS = {
    "bert": _BERT,
    "roberta": {**_BERT, "type_vocab_size": 1, "pad_token_id": 1},
    "distilbert": {"dim": 48, "hidden_dim": 80, "n_heads": 4, "n_layers": 2},
    "nomic_bert": {**_BERT, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}},
    "modernbert": {
        **_SIZES,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
        "num_hidden_layers": 4,
        "local_attention": 10,
        "global_attn_every_n_layers": 2,
        "global_rope_theta": 900.0,
        "local_rope_theta": 70.0,
        "norm_eps": 1e-3,
    },
    "gemma3_text": {
        **_DECODER,
        "num_hidden_layers": 3,
        "sliding_window": 10,
        "sliding_window_pattern": 3,
        "query_pre_attn_scalar": 30,
        "use_bidirectional_attention": True,
    },
    "qwen3": _DECODER,
    "llama": _DECODER,
}


def wordpiece(**settings):
    letters = [chr(code) for code in range(33, 127)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    tokens += ["the", "The", "router", "expert", "caf", "##é", "火", "##▁a"]
    return transformers.BertTokenizer(vocab={text: at for at, text in enumerate(tokens)}, **settings)


def model(class_name, **overrides):
    kind = getattr(transformers, class_name)
    values = {"vocab_size": 384, "pad_token_id": 0, **CONFIGS[kind.config_class.model_type], **overrides}
    made = kind._from_config(kind.config_class(**values), attn_implementation="eager")
    made.config.architectures = [class_name]
    random = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, tensor in made.named_parameters():
            mean, deviation = (0.8, 0.25) if tensor.ndim == 1 else (0, tensor.shape[-1] ** -0.5)
            tensor.normal_(*((0, 0.2) if name.endswith("bias") else (mean, deviation)), generator=random)
    return made.eval()


def save(live, folder, *, pooling=None, dense=(), tokenizer=None):
    """`pooling` is that module's config, and `dense` holds matrices. The layout is sentence-transformers'."""
    transformers.utils.logging.disable_progress_bar()
    live.save_pretrained(folder)
    usual = wordpiece if live.config.model_type in ("bert", "distilbert", "nomic_bert") else tiny.tokenizer
    (tokenizer or usual()).save_pretrained(folder)
    modules = [("Pooling", pooling)] * bool(pooling)
    for rows, columns in (weight.shape for weight in dense):
        plain = {"bias": False, "activation_function": "torch.nn.modules.linear.Identity"}
        modules.append(("Dense", {"in_features": columns, "out_features": rows, **plain}))
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / listed[-1]["path"]).mkdir()
        (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(config))
    for number, weight in enumerate(dense, 2):
        save_file({"linear.weight": weight}, folder / f"{number}_Dense" / "model.safetensors")
    if modules:
        (folder / "modules.json").write_text(json.dumps(listed))
    return folder


def embed(path, text=TEXT, *options, newer=False):
    """The text's ids, and its vector or each token's, in one row."""
    with tempfile.TemporaryDirectory() as folder:
        saving = ("--embedding", "--save-logits", "--logits-output-dir", folder)
        done = llama.run("llama-debug", "-m", path, "-p", text, *_OPTIONS, *options, *saving, newer=newer)
        assert done.returncode == 0, done.stderr[-3000:]
        (ids,), (vectors,) = (Path(folder).glob(f"*-{name}.bin") for name in ("tokens", "embeddings"))
        return np.fromfile(ids, np.int32).tolist(), np.fromfile(vectors, np.float32).astype(np.float64)


def rank(path, query, document):
    """The ids of the pair as llama-embedding joins it, and its first score."""
    options = ("-p", f"{query}\t{document}", "--verbose-prompt", "--embd-separator", "<#>")
    # On a busy machine it may exit before it has printed everything.
    for _ in range(20):
        done = llama.run("llama-embedding", "-m", path, *options, *_OPTIONS)
        assert done.returncode == 0, done.stderr[-3000:]
        if score := re.search(r"rerank score 0: +(\S+)", done.stdout):
            return [int(each) for each in re.findall(r"(?m)^ *(\d+) -> '", done.stdout)], float(score[1])
    raise AssertionError(done.stdout)


def run(live, ids):
    with torch.no_grad():
        return live(torch.tensor([ids]))


def error(found, reference):
    """Of the worst row: its squared difference over the reference's squared length."""
    reference = reference.double().numpy().reshape(-1, reference.shape[-1])
    # Scores are the first few numbers of a vector.
    found = (found[: reference.size] if reference.size < 4 else found).reshape(reference.shape)
    return (((found - reference) ** 2).sum(1) / (reference**2).sum(1)).max()
