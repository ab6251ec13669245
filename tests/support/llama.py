"""Real llama.cpp servers, with a small model whose weights are random."""

import string

import gguf
import numpy as np

CHAT_TEMPLATE = (
    "{% for each in messages %}[{{ each.role }}]{{ each.content }}\n{% endfor %}[assistant]"
)


def write_model(path, width=64, layers=1):
    """It reads a character at a time, and says only lower-case letters, without end."""
    random, kinds = np.random.default_rng(0), gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= dict.fromkeys("▁" + string.ascii_lowercase, kinds.NORMAL)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(16384)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(4 * width)
    writer.add_head_count(width // 32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([0.0] * len(tokens))
    writer.add_chat_template(CHAT_TEMPLATE)

    def weights(*shape):
        return random.normal(0, 0.02, shape).astype(np.float32)

    # The first feature is large for every token, and only letters are drawn to it.
    embedding, output = weights(len(tokens), width), weights(len(tokens), width)
    embedding[:, 0], output[-26:, 0] = 50, 5
    tensors = {"token_embd": embedding, "output": output, "output_norm": np.ones(width, np.float32)}
    for layer in range(layers):
        own = {f"attn_{each}": weights(width, width) for each in ("q", "k", "v", "output")}
        own |= {f"ffn_{each}": weights(4 * width, width) for each in ("gate", "up")}
        own |= {"ffn_down": weights(width, 4 * width)}
        own |= dict.fromkeys(("attn_norm", "ffn_norm"), tensors["output_norm"])
        tensors |= {f"blk.{layer}.{name}": each for name, each in own.items()}
    for name, each in tensors.items():
        writer.add_tensor(f"{name}.weight", each)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def engine_command(program, model, name, port, slots=2):
    flags = f"--host 127.0.0.1 --port {port} --alias {name} --parallel {slots} --threads 1"
    quietly = "--offline --no-warmup --log-disable"
    return [program, "--model", model, "--ctx-size", 4096 * slots, *f"{flags} {quietly}".split()]
