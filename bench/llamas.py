"""Llamas with random weights, by the names that the presets use."""

from transformers import AutoModelForCausalLM, LlamaConfig

from bench.presets import LLAMAS


def llama(name, device, **options):
    width, layers, heads, key_heads, feed_forward, vocabulary = LLAMAS[name]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        intermediate_size=feed_forward,
    )
    with device:
        return AutoModelForCausalLM.from_config(config, **options)
