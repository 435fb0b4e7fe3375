"""Real models for the scripts beside this one: SmolLM2 from Hugging Face, as GGUF, under llama.cpp's server.

pip install gguf huggingface_hub numpy      # and llama.cpp, as from conda-forge
python scripts/models.py FOLDER             # writes 135M.gguf and 360M.gguf there
"""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

SIZES = ("135M", "360M")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def served(program, model, port=None, parallel=4):
    """Gives the server's URL. Whatever the weights are, it calls them `model`."""
    port = port or free_port()
    command = [
        program,
        "--model",
        model,
        "--alias",
        "model",
        "--port",
        port,
        "--parallel",
        parallel,
        "--ctx-size",
        4096,
    ]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def convert(size, target):
    """Write the model with its matrices in 8 bits."""
    import gguf
    from huggingface_hub import hf_hub_download

    def fetched(name):
        return Path(hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", name))

    config = json.loads(fetched("config.json").read_text())
    heads, shared_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(shared_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    tokenizer = json.loads(fetched("tokenizer.json").read_text("utf-8"))
    vocabulary, special = tokenizer["model"]["vocab"], {each["content"] for each in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(fetched("tokenizer_config.json").read_text())["chat_template"])

    names, eight_bits = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, values in tensors(fetched("model.safetensors")):
        if count := {"q_proj": heads, "k_proj": shared_heads}.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows, where Hugging Face rotates the two halves of a head.
            values = values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        packed = (
            {"tensor": gguf.quantize(values, eight_bits), "raw_dtype": eight_bits}
            if values.ndim == 2
            else {"tensor": values}
        )
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), **packed)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tensors(path):
    """Each tensor of a file of bfloat16, which NumPy lacks, as float32."""
    import numpy

    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for name, facts in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, last = (start + offset for offset in facts["data_offsets"])
            halves = numpy.frombuffer(data[first:last], numpy.uint16)
            yield name, (halves.astype(numpy.uint32) << 16).view(numpy.float32).reshape(facts["shape"])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    for each in SIZES:
        convert(each, Path(sys.argv[1], f"{each}.gguf"))
