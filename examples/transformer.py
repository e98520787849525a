"""A small transformer whose feed-forward blocks are trees, trained to predict a text's next byte.

    python examples/transformer.py

It learns from the source of Python's standard library, and then writes some of its own. That takes
about half a minute on a CPU, and it uses a GPU if there is one. Only `trees`, and the line with
`tel.param_groups`, differ from any other transformer. docs/transformer.md has the measurements.
"""

import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import tel_triton as tel

BYTE_VALUES = 256
WIDTH = 64
HEADS = 4
CONTEXT = 64
BATCH_SIZE = 16
LEARNING_RATE = 0.02


def trees(width: int) -> nn.Module:
    """The feed-forward block. Of each tree's 256 leaves, a token reaches about 12."""
    return tel.TreeEnsemble(width, width, num_trees=8, depth=8, target_leaves=12)


class Attention(nn.Module):
    """Causal self-attention, with rotary position embeddings."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each of the three is [batch, heads, length, head width].
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        return self.output(y.transpose(1, 2).flatten(2))


def rotate(x: Tensor) -> Tensor:
    """Turn each pair of features in x [..., length, features], in proportion to its position."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    positions = torch.arange(pairs.shape[-2], device=x.device)
    frequencies = torch.logspace(0, -2, pairs.shape[-1], device=x.device)
    angles = torch.outer(positions, frequencies)
    turned = pairs * torch.polar(torch.ones_like(angles), angles)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


class Layer(nn.Module):
    """Attention and then a feed-forward block. Each gets normalised input, which trees expect."""

    def __init__(self, width: int, heads: int, feed_forward: nn.Module) -> None:
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(width), Attention(width, heads))
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), feed_forward)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


def transformer(
    feed_forward: Callable[[int], nn.Module], width: int, heads: int, layers: int
) -> nn.Module:
    """A model from bytes [batch, length] to the logits of each one's successor."""
    return nn.Sequential(
        nn.Embedding(BYTE_VALUES, width),
        *[Layer(width, heads, feed_forward(width)) for _ in range(layers)],
        nn.LayerNorm(width),
        nn.Linear(width, BYTE_VALUES),
    )


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The mean cross-entropy, in nats, over windows of text [batch, context + 1]."""
    logits = model(windows[:, :-1])
    return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def random_windows(text: Tensor, count: int) -> Tensor:
    """[count, CONTEXT + 1], from anywhere in the text."""
    windows = text.unfold(0, CONTEXT + 1, 1)
    return windows[torch.randint(len(windows), (count,))].long()


@torch.no_grad()
def continued(model: nn.Module, prompt: Tensor, length: int) -> str:
    """The prompt's bytes, and `length` more that are sampled from the model."""
    text = prompt
    for _ in range(length):
        logits = model(text[None, -CONTEXT:])[0, -1]
        text = torch.cat([text, torch.multinomial(logits.softmax(0), 1)])
    return bytes(text.tolist()).decode(errors="replace")


def main(steps: int = 1200) -> None:
    """Train, and print the loss on held-out text and a sample."""
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = bytearray().join(file.read_bytes() for file in files)
    text = torch.frombuffer(source, dtype=torch.uint8).to(device)
    held_out, training = text.tensor_split([len(text) // 20])

    model = transformer(trees, WIDTH, HEADS, layers=2).to(device)
    groups = tel.param_groups(model, LEARNING_RATE, split_lr=0.3 * LEARNING_RATE, weight_decay=0.1)
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    # The rate rises for a fifth of the steps, and then falls to zero.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(step / steps / 0.2, (1 - step / steps) / 0.8)
    )

    for step in range(1, steps + 1):
        loss = next_byte_loss(model, random_windows(training, BATCH_SIZE))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % 200 == 0:
            print(f"step {step}: training loss {loss.item():.2f}")

    # The trees steer their gamma while they train, and keep it still from here on.
    model.eval()
    with torch.no_grad():
        print(f"held-out loss {next_byte_loss(model, random_windows(held_out, 256)):.2f}\n")
    print(continued(model, torch.tensor(list(b"def "), device=device), 300))


if __name__ == "__main__":
    main()
