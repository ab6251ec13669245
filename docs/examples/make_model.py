"""Download a small chat model, and write it as smol.gguf, the file that llama.cpp reads.

It needs ``pip install gguf huggingface_hub safetensors``. Most models can be had as GGUF already.
"""

import json
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import safetensors

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main() -> None:
    files = ["*.json", "model.safetensors"]
    folder = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter("smol.gguf", "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["attn_q"])
    writer.add_head_count_kv(heads["attn_k"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = tokenizer["model"]["vocab"]
    special = {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if each in special else kinds.NORMAL for each in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    content = (folder / "model.safetensors").read_bytes()
    for given, tensor in safetensors.deserialize(content):  # type: ignore[no-untyped-call]
        name = names.get_name(given, try_suffixes=[".weight"]) or given
        # NumPy has no bfloat16, which is the upper half of a float32.
        halves = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        weights = (halves.astype(np.uint32) << 16).view(np.float32)
        if count := heads.get(name.split(".")[-2]):  # llama.cpp interleaves each head's two halves.
            by_head = weights.reshape(count, 2, -1, weights.shape[1])
            weights = by_head.swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(name, weights.astype(np.float16 if weights.ndim > 1 else np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
