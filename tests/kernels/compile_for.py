"""Compiles the launches that the ops really make, for a card that is not here: `python -m ... 80 [CASE]...`.

Prints a JSON line for each kernel. A stub driver names the target, and meta tensors stand in for data.
"""

import contextlib
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

import cfe_kernels.triton as kernels
from cfe_core.ops.head import Head
from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.triton import flash, tiles


class Driver:
    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def head(dtype, width, vocabulary, rows=3584, biased=True, smoothing=0.1):
    layer = Head(
        empty(vocabulary, width, dtype=dtype),
        empty(vocabulary, dtype=torch.float32) if biased else None,
        dtype,
    )
    layer.sweep(
        empty(rows, width, dtype=dtype), empty(rows, dtype=torch.int64), smoothing, lambda _, loss: loss
    )


def logits(dtype, rows=3584):
    z, target = empty(rows, 32000, dtype=dtype), empty(rows, dtype=torch.int64)
    kernels.softmax_rows(z, target, 0.1)
    kernels.softmax_rows(z, target, 0.1, scale=empty(rows, dtype=torch.float32), out=torch.empty_like(z))


def norm(dtype, residual_dtype, width, p=0.1, rows=3584):
    x, residual = empty(rows, width, dtype=dtype), empty(2 * rows, width, dtype=residual_dtype)
    vector, seed = empty(width, dtype=residual_dtype), empty(dtype=torch.int64) if p else None
    extra = vector if p else None
    out, operand, *saved = kernels.norm_forward(
        x, residual, extra, extra, vector, vector, p, seed, 1e-5, True, rows if p else 0
    )
    kernels.norm_backward(out, operand if p else None, out if p else None, *saved, vector, p, x)


def activation(kind, dtype, width, p, rows=3584):
    x, seed = empty(rows, width, dtype=dtype), empty(dtype=torch.int64) if p else None
    kernels.activate_backward(kernels.activate(x, kind, p, seed), x, kind, p, seed)


def attention(dtype, head_dim, causal, heads=8, key_heads=8, p=0.0, rows=3584):
    """On views into one product. Other row counts bring other offsets and other longest segments."""
    offsets, longest = empty(rows // 30 + 2, dtype=torch.int32), min(rows, 999)
    layout = kernels.attention_layout(
        (offsets,) * 2, (rows,) * 2, (longest << 30,) * 2, causal, offsets.device
    )
    qkv, seed = empty(rows, heads + 2 * key_heads, head_dim, dtype=dtype), empty(dtype=torch.int64)
    call = AttentionCall([qkv], layout, seed if p else None, heads, longest, longest, causal, 0.125, p)
    out, *kept = kernels.attention_forward(call)
    kernels.attention_backward(call, out, out, *kept)


def flash_tail(rows=3584):
    flash._with_tail(
        empty(rows, 1024, 1024, dtype=BF16), empty(rows, dtype=torch.int32), empty(1, dtype=FP32)
    )


BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
CASES = {
    "base head": lambda **size: head(BF16, 512, 32000, **size),
    "base hinge": lambda **size: head(BF16, 512, 32000, biased=False, smoothing=0.0, **size),
    "odd vocabulary": lambda **size: head(BF16, 1024, 58101, **size),
    "odd width": lambda **size: head(BF16, 144, 6000, **size),
    "wide head": lambda **size: head(BF16, 5120, 256206, **size),
    "float16 head": lambda **size: head(FP16, 512, 50265, **size),
    "float32 head": lambda **size: head(FP32, 512, 32000, **size),
    "logits": lambda **size: logits(BF16, **size),
    "base norm": lambda **size: norm(BF16, FP32, 512, **size),
    "tiny norm": lambda **size: norm(FP32, FP32, 128, **size),
    "odd norm": lambda **size: norm(FP16, FP16, 768, p=0.0, **size),
    "wide norm": lambda **size: norm(BF16, BF16, 4096, **size),
    "dropout": lambda **size: activation("identity", FP32, 512, 0.1, **size),
    "relu": lambda **size: activation("relu", BF16, 2048, 0.0, **size),
    "gelu": lambda **size: activation("gelu", FP16, 3072, 0.1, **size),
    "silu": lambda **size: activation("silu", BF16, 1040, 0.0, **size),
    "base attention": lambda **size: attention(BF16, 64, False, **size),
    "causal attention with dropout": lambda **size: attention(BF16, 64, True, p=0.1, **size),
    "narrow attention": lambda **size: attention(FP16, 16, True, **size),
    "tiny attention": lambda **size: attention(BF16, 32, False, 4, 4, **size),
    "odd attention": lambda **size: attention(FP16, 80, False, **size),
    "grouped attention": lambda **size: attention(BF16, 128, True, 32, 8, p=0.1, **size),
    "wide attention": lambda **size: attention(BF16, 256, True, 8, 1, p=0.1, **size),
    "float32 attention": lambda **size: attention(FP32, 64, True, p=0.1, **size),
    "float32 grouped attention": lambda **size: attention(FP32, 128, False, 8, 2, **size),
    "float32 wide attention": lambda **size: attention(FP32, 256, True, p=0.1, **size),
    "flash tail": flash_tail,
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "threads": 32 * kernel.metadata.num_warps,
        "registers": int(usage["REG"]),
        "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
        "instructions": sorted(
            set(re.findall(r"\b(?:ld|st|cp|mma|wgmma|atom|red)\.[\w.:]+", kernel.asm["ptx"]))
        ),
    }


def main(architecture, chosen):
    triton.runtime.driver.set_active(Driver(architecture))
    tiles.for_card = lambda device: tiles.TILES[architecture]
    compiled, run, guards, unguarded = {}, JITFunction.run, [], set()

    @contextlib.contextmanager
    def device_of(tensor):
        guards.append(tensor)
        yield
        guards.pop()

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel
        for kind, value in zip(kernel.src.signature.values(), args, strict=False):
            assert kind != "i32" or value < 2**31, kernel.name  # the launcher would raise
        if not any(
            guard.untyped_storage() is argument.untyped_storage()
            for guard in guards
            for argument in filter(torch.is_tensor, args)
        ):
            unguarded.add(kernel.hash)

    JITFunction.run, torch.cuda.device_of = compile_only, device_of
    for name in filter(re.compile(chosen).search, CASES):
        case = CASES[name]
        compiled.clear()
        case()
        first = list(compiled.values())
        for rows in (1, 777):
            case(rows=rows)
        for kernel in first:
            launch = {"recompiled": len(compiled) - len(first), "guarded": kernel.hash not in unguarded}
            print(json.dumps({"case": name, **launch, **describe(kernel)}))


if __name__ == "__main__":
    main(int(sys.argv[1]), "|".join(sys.argv[2:]))
