"""Tiny seeded instances of real architectures, for tests.

`model, batch, loss = zoo.build("llama")` gives a model in train mode, for `loss(model, batch)`.
Keywords go to the builder. A test is skipped if the model's library is missing.
"""

from typing import Any, NamedTuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

VOCAB = 96
BUILDERS = {}


class Case(NamedTuple):
    model: nn.Module
    batch: Any
    loss: Any


def build(name, **options):
    torch.manual_seed(0)
    model, batch, loss = BUILDERS[name](**options)
    return Case(model.train(), batch, loss)


def builder(function):
    BUILDERS[function.__name__] = function
    return function


def own_loss(model, batch):
    return model(**batch).loss


def classification_loss(model, batch):
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def regression_loss(model, batch):
    inputs, targets = batch
    return F.mse_loss(model(inputs), targets)


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


def text(seq_len):
    tokens = torch.randint(4, VOCAB, (2, seq_len))
    return {"input_ids": tokens, "labels": tokens}


def images(size):
    return torch.randn(2, 3, size, size), torch.randint(10, (2,))


def transformers():
    return pytest.importorskip("transformers")


def encoder_shape(layers):
    return {"num_hidden_layers": layers, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}


def decoder_shape(layers):
    return {**encoder_shape(layers), "num_key_value_heads": 2, "vocab_size": VOCAB}


@builder
def llama(layers=4, seq_len=32, use_cache=False, **config):
    hf = transformers()
    config = hf.LlamaConfig(**decoder_shape(layers) | config, use_cache=use_cache)
    return hf.LlamaForCausalLM(config), text(seq_len), own_loss


@builder
def lora(**options):
    """Adapters on a frozen Llama: no block's input needs a gradient until the first adapter has run."""
    peft = pytest.importorskip("peft")
    model, batch, loss = llama(**options)
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "v_proj"], lora_dropout=0.1, init_lora_weights=False
    )
    return peft.get_peft_model(model, config), batch, loss


@builder
def gpt2(layers=4, seq_len=32, use_cache=False):
    hf = transformers()
    config = hf.GPT2Config(
        n_layer=layers,
        n_embd=32,
        n_head=4,
        n_positions=2 * seq_len,
        vocab_size=VOCAB,
        bos_token_id=1,
        eos_token_id=2,
        use_cache=use_cache,
    )
    return hf.GPT2LMHeadModel(config), text(seq_len), own_loss


@builder
def bert(layers=4, seq_len=32):
    hf = transformers()
    config = hf.BertConfig(**encoder_shape(layers), vocab_size=VOCAB)
    return hf.BertForMaskedLM(config), text(seq_len), own_loss


@builder
def t5(layers=3, seq_len=32, use_cache=False):
    hf = transformers()
    config = hf.T5Config(
        num_layers=layers,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_heads=4,
        vocab_size=VOCAB,
        decoder_start_token_id=0,
        use_cache=use_cache,
    )
    return hf.T5ForConditionalGeneration(config), text(seq_len), own_loss


@builder
def mixtral(layers=3, seq_len=32, use_cache=False):
    """The loss includes the routers' load-balancing term."""
    hf = transformers()
    config = hf.MixtralConfig(
        **decoder_shape(layers),
        num_local_experts=4,
        output_router_logits=True,
        router_aux_loss_coef=0.1,
        router_jitter_noise=0.01,
        use_cache=use_cache,
    )
    return hf.MixtralForCausalLM(config), text(seq_len), own_loss


@builder
def whisper(layers=2, seq_len=16):
    hf = transformers()
    stacks = {
        f"{stack}_{key}": value
        for stack in ("encoder", "decoder")
        for key, value in {"layers": layers, "attention_heads": 4, "ffn_dim": 64}.items()
    }
    config = hf.WhisperConfig(
        **stacks,
        d_model=32,
        num_mel_bins=16,
        max_source_positions=2 * seq_len,
        max_target_positions=seq_len,
        vocab_size=VOCAB,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        dropout=0.1,
        use_cache=False,
    )
    batch = {"input_features": torch.randn(2, 16, 4 * seq_len), "labels": text(seq_len)["labels"]}
    return hf.WhisperForConditionalGeneration(config), batch, own_loss


@builder
def llava(layers=2, seq_len=32):
    hf = transformers()
    image_token, patches = 3, 16
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**encoder_shape(layers), image_size=32, patch_size=8),
        text_config=hf.LlamaConfig(**decoder_shape(layers), use_cache=False),
        image_token_index=image_token,
        image_seq_length=patches,
        vision_feature_layer=-1,
    )
    batch = text(seq_len) | {"pixel_values": torch.randn(2, 3, 32, 32)}
    batch["input_ids"][:, :patches] = image_token
    return hf.LlavaForConditionalGeneration(config), batch, own_loss


@builder
def resnet50(size=64, width=8):
    """ResNet-50's depth and layout; `width=64` is the full-sized bottleneck."""
    models = pytest.importorskip("torchvision.models")
    return models.resnet50(num_classes=10, width_per_group=width), images(size), classification_loss


@builder
def densenet121(size=32, growth_rate=4):
    """DenseNet-121's depth and layout; `growth_rate=32` is the full size."""
    models = pytest.importorskip("torchvision.models")
    model = models.DenseNet(growth_rate, (6, 12, 24, 16), 2 * growth_rate, num_classes=10)
    return model, images(size), classification_loss


@builder
def efficientnet(size=64):
    models = pytest.importorskip("torchvision.models")
    model = models.efficientnet_b0(num_classes=10, stochastic_depth_prob=0.5)
    return model, images(size), classification_loss


@builder
def vit(layers=4, size=48):
    model = pytest.importorskip("timm").create_model(
        "vit_tiny_patch16_224",
        img_size=size,
        patch_size=8,
        embed_dim=48,
        depth=layers,
        num_classes=10,
        drop_path_rate=0.1,
    )
    return model, images(size), classification_loss


@builder
def swin(size=32):
    model = pytest.importorskip("timm").create_model(
        "swin_tiny_patch4_window7_224",
        img_size=size,
        window_size=4,
        embed_dim=16,
        depths=(2, 2),
        num_heads=(2, 4),
        num_classes=10,
    )
    return model, images(size), classification_loss


def denoising_loss(model, batch):
    noisy, timesteps, noise = batch
    return F.mse_loss(model(noisy, timesteps).sample, noise)


@builder
def diffusion_unet(size=16):
    model = pytest.importorskip("diffusers").UNet2DModel(
        sample_size=size,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
        dropout=0.1,
    )
    noisy, noise = torch.randn(2, 2, 3, size, size)
    return model, (noisy, torch.tensor([10, 500]), noise), denoising_loss


# The rest need nothing but torch.


class SelfAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        return self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = SelfAttention(width)
        self.norm2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(dropout)
        )

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, layers=4, width=32, dropout=0.1):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, width)
        self.layers = nn.ModuleList(Block(width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCAB)

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


@builder
def gpt(seq_len=32, **options):
    return GPT(**options), torch.randint(VOCAB, (2, seq_len + 1)), next_token_loss


class DoubleConv(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__()
        for channels in (inputs, outputs):
            self.extend(
                [nn.Conv2d(channels, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
            )


class Up(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.grow = nn.ConvTranspose2d(2 * outputs, outputs, 2, stride=2)
        self.conv = DoubleConv(2 * outputs, outputs)

    def forward(self, x, skip):
        return self.conv(torch.cat([self.grow(x), skip], 1))


class UNet(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.down1 = DoubleConv(3, width)
        self.down2 = DoubleConv(width, 2 * width)
        self.bottom = DoubleConv(2 * width, 4 * width)
        self.up2 = Up(2 * width)
        self.up1 = Up(width)
        self.head = nn.Conv2d(width, 3, 1)

    def forward(self, x):
        first = self.down1(x)
        second = self.down2(F.max_pool2d(first, 2))
        bottom = self.bottom(F.max_pool2d(second, 2))
        return self.head(self.up1(self.up2(bottom, second), first))


@builder
def unet(size=16):
    return UNet(), tuple(torch.randn(2, 2, 3, size, size)), regression_loss


@builder
def chain(layers=8, width=32, rows=64):
    """Identical blocks with no norm, in a `Sequential`."""
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks), tuple(torch.randn(2, rows, width)), regression_loss
