import re

import pytest
import torch
from torch import nn

from ckconf.transform import find_blocks, find_roles
from tests import torchscript, zoo


def paths(model, pattern):
    found = [name for name, _ in model.named_modules() if re.fullmatch(pattern, name)]
    assert found
    return found


def instances(model, *class_names):
    found = [name for name, module in model.named_modules() if type(module).__name__ in class_names]
    assert found
    return found


def module(class_name="Model", **children):
    """An instance of a class with that name, a forward of its own and those children."""
    made = CLASSES.setdefault(class_name, type(class_name, (nn.Module,), {"forward": lambda self, x: x}))()
    for key, child in children.items():
        made.add_module(key, child)
    return made


CLASSES = {}


def linear():
    return nn.Linear(4, 4)


def mlp():
    return nn.Sequential(linear(), nn.GELU(), linear())


def block():
    return zoo.Block(4, 0.0)


def conv_unit():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())


def listed(make, count=3):
    return nn.ModuleList(make() for _ in range(count))


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("llama", ["LlamaDecoderLayer"]),
        ("gpt2", ["GPT2Block"]),
        ("bert", ["BertLayer"]),
        ("t5", ["T5Block"]),
        ("mixtral", ["MixtralDecoderLayer"]),
        ("whisper", ["WhisperEncoderLayer", "WhisperDecoderLayer"]),
        ("llava", ["CLIPEncoderLayer", "LlamaDecoderLayer"]),
        ("resnet50", ["Bottleneck"]),
        ("densenet121", ["_DenseLayer"]),
        ("efficientnet", ["MBConv"]),
        ("vit", ["Block"]),
        ("swin", ["SwinTransformerBlock"]),
        pytest.param("diffusion_unet", ["ResnetBlock2D", "Attention"], marks=pytest.mark.slow),
        ("unet", ["DoubleConv", "Up"]),
    ],
)
def test_blocks_of_real_models(name, classes):
    model = zoo.build(name).model
    every = instances(model, *classes)
    outermost = [path for path in every if path.rpartition(".")[0] not in every]
    assert list(find_blocks(model)) == outermost


@pytest.mark.parametrize("name", ["llama", "t5", "whisper", "llava", "vit", "gpt"])
def test_a_model_one_layer_deep_has_the_same_kind_of_block(name):
    shallow, deep = (find_blocks(zoo.build(name, layers=layers).model) for layers in (1, 2))
    assert list(shallow) == [path for path in deep if path.endswith(".0")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "name", "classes"),
    [
        ("transformers", "albert", ["AlbertLayer"]),
        ("transformers", "encodec", ["EncodecResnetBlock"]),
        ("transformers", "hgnet_v2", ["HGNetV2BasicLayer"]),
        ("transformers", "mobilebert", ["MobileBertLayer"]),
        ("transformers", "mamba", ["MambaBlock"]),
        ("transformers", "perceiver", ["PerceiverLayer"]),
        ("transformers", "segformer", ["SegformerLayer"]),
        ("transformers", "switch_transformers", ["SwitchTransformersBlock"]),
        ("transformers", "wav2vec2", ["Wav2Vec2EncoderLayer"]),
        ("transformers", "xlnet", ["XLNetLayer"]),
        ("timm", "convnext_tiny", ["ConvNeXtBlock"]),
        ("timm", "ghostnet_050", ["GhostBottleneck"]),
        ("timm", "mixer_s32_224", ["MixerBlock"]),
        ("timm", "nf_resnet26", ["NormFreeBlock"]),
        ("timm", "regnety_002", ["Bottleneck"]),
        ("torchvision", "efficientnet_v2_s", ["FusedMBConv", "MBConv"]),
        ("torchvision", "shufflenet_v2_x1_0", ["InvertedResidual"]),
        ("torchvision", "squeezenet1_0", ["Fire"]),
        ("torchvision", "swin_t", ["SwinTransformerBlock"]),
        ("diffusers", "UNet2DConditionModel", ["ResnetBlock2D", "BasicTransformerBlock"]),
    ],
)
def test_blocks_of_further_architectures(library, name, classes):
    package = pytest.importorskip(library)
    builders = {
        "transformers": lambda: package.AutoModel.from_config(package.AutoConfig.for_model(name)),
        "timm": lambda: package.create_model(name),
        "torchvision": lambda: package.models.get_model(name),
        "diffusers": lambda: getattr(package, name)(),
    }
    with torch.device("meta"):
        model = builders[library]()
    assert list(find_blocks(model)) == instances(model, *classes)


def own_matrix():
    made = module("Mixer")
    made.weight = nn.Parameter(torch.ones(4, 4))
    return made


def normless_block():
    return module("Layer", attn=zoo.SelfAttention(4), mlp=mlp())


def expert():
    return module("Specialist", norm=nn.LayerNorm(4), up=linear(), down=linear())


def expert_block():
    return module("Layer", norm=nn.LayerNorm(4), attn=zoo.SelfAttention(4), experts=listed(expert))


def head():
    return nn.Sequential(linear(), nn.LayerNorm(4), linear())


def down():
    return module("Down", run=nn.Sequential(nn.MaxPool2d(2), zoo.DoubleConv(4, 4)))


def double_unit():
    units = (module("ConvNorm", conv=nn.Conv2d(4, 4, 1), norm=nn.BatchNorm2d(4)) for _ in range(2))
    return module("Double", run=nn.Sequential(*units))


HAND_WRITTEN = {
    "torch's transformer": (lambda: nn.Transformer(8, 2, 2, 2, 8, batch_first=True), r"\w+\.layers\.\d"),
    "a ModuleDict trunk": (
        lambda: module(trunk=nn.ModuleDict({"wte": nn.Embedding(4, 4), "h": listed(block)}), head=linear()),
        r"trunk\.h\.\d",
    ),
    "blocks keyed by number": (
        lambda: module(layers=nn.ModuleDict({"0": block(), "1": block()})),
        r"layers\.\d",
    ),
    "blocks as numbered attributes": (lambda: module(b1=block(), b2=block(), out=linear()), r"b\d"),
    "blocks as named attributes": (lambda: module(first=block(), second=block()), "first|second"),
    "one block": (lambda: module(embed=linear(), body=block(), out=linear()), "body"),
    "the model is a block": (lambda: nn.TransformerEncoderLayer(4, 1, 4), ""),
    "one block used four times": (lambda: module(layers=nn.ModuleList([block()] * 4)), r"layers\.0"),
    "a head after the blocks": (lambda: nn.Sequential(linear(), block(), block(), head()), "1|2"),
    "functional norms": (lambda: module(h=listed(normless_block)), r"h\.\d"),
    "no norms": (lambda: zoo.build("chain").model, r"\d"),
    "no norms, in stages": (lambda: nn.Sequential(*(zoo.build("chain").model for _ in "ab")), r"\d\.\d"),
    "no norms but in the head": (lambda: nn.Sequential(mlp(), mlp(), mlp(), head()), "[0-2]"),
    "own parameters": (lambda: nn.Sequential(own_matrix(), own_matrix()), r"\d"),
    "no parameters": (lambda: nn.Sequential(module("Wave"), module("Wave")), r"\d"),
    "bare layers": (lambda: nn.Sequential(linear(), nn.ReLU(), linear(), nn.ReLU()), "0|2"),
    "convolution units": (
        lambda: nn.Sequential(nn.Sequential(*listed(conv_unit)), nn.Flatten(), linear()),
        r"0\.\d",
    ),
    "experts with norms": (lambda: module(layers=listed(expert_block)), r"layers\.\d"),
    "a U-Net of Down modules": (
        lambda: module(inc=zoo.DoubleConv(4, 4), down1=down(), down2=down()),
        r"inc|down\d",
    ),
    "a U-Net of lists": (
        lambda: module(downs=listed(lambda: zoo.DoubleConv(4, 4)), bottom=zoo.DoubleConv(4, 4), out=linear()),
        r"downs\.\d|bottom",
    ),
    "a U-Net of paired units": (
        lambda: module(downs=listed(double_unit, 2), bottom=double_unit()),
        r"downs\.\d|bottom",
    ),
    "two towers, one without norms": (
        lambda: module(text=listed(normless_block), image=listed(block)),
        r"(text|image)\.\d",
    ),
}


@pytest.mark.parametrize("case", HAND_WRITTEN)
def test_blocks_of_hand_written_models(case):
    make, pattern = HAND_WRITTEN[case]
    model = make()
    assert list(find_blocks(model)) == paths(model, pattern)


@pytest.mark.parametrize(
    "model", [nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))]
)
def test_a_model_without_repetition_has_no_blocks(model):
    assert find_blocks(model) == {}


@pytest.mark.parametrize(
    ("name", "role", "pattern"),
    [
        ("llama", "attention", r".*\.self_attn"),
        ("llama", "mlp", r".*\.mlp"),
        ("llama", "norm", r".*_layernorm"),
        ("llama", "activation", r".*\.act_fn"),
        ("gpt2", "attention", r".*\.attn"),
        ("gpt2", "activation", r".*\.act"),
        ("bert", "attention", r".*\.attention"),
        ("bert", "mlp", r".*\.intermediate"),
        ("t5", "attention", r"encoder.*layer\.0|decoder.*layer\.[01]"),
        ("t5", "mlp", r"encoder.*layer\.1|decoder.*layer\.2"),
        ("mixtral", "mlp", r".*\.mlp"),
        ("mixtral", "experts", r".*\.experts"),
        ("whisper", "attention", r".*_attn"),
        ("resnet50", "norm", r"layer.*(bn\d|downsample\.1)"),
        ("resnet50", "activation", r"layer.*relu"),
        ("vit", "mlp", r".*\.mlp"),
        ("swin", "attention", r".*\.attn"),
        ("gpt", "mlp", r".*\.mlp"),
    ],
)
def test_parts_of_real_models(name, role, pattern):
    model = zoo.build(name).model
    assert list(find_roles(model)[role]) == paths(model, pattern)


@pytest.mark.parametrize(
    ("name", "role"), [("whisper", "mlp"), ("llama", "experts"), ("resnet50", "attention")]
)
def test_a_missing_part_is_not_invented(name, role):
    assert find_roles(zoo.build(name).model)[role] == {}


def test_parts_are_recognized_by_what_they_hold():
    def unit():
        mixer = module("Looker", wq=linear(), wk=linear(), wv=linear())
        return module("Storey", a=nn.RMSNorm(4), b=mixer, c=mlp())

    roles = find_roles(module(stack=listed(unit, 1)))
    assert {role: list(found) for role, found in roles.items()} == {
        "block": ["stack.0"],
        "attention": ["stack.0.b"],
        "paired_attention": [],
        "mlp": ["stack.0.c"],
        "experts": [],
        "norm": ["stack.0.a"],
        "activation": ["stack.0.c.1"],
        "head": [],
        "embedding": [],
    }


def test_a_projection_around_the_blocks_of_a_stage_is_no_head():
    def stage():
        return module("Stage", proj_in=linear(), blocks=listed(block, 2), proj_out=linear())

    assert not find_roles(module(stages=listed(stage, 2), conv_out=nn.Conv1d(4, 4, 1)))["head"]
    assert list(find_roles(module(stages=listed(stage, 2), proj_out=linear()))["head"]) == ["proj_out"]
    assert list(find_roles(stage())["head"]) == ["proj_out"]


def test_halves_with_no_module_around_them_are_blocks_and_parts():
    def pair():
        halves = (module(name, norm=nn.LayerNorm(4), a=linear(), b=linear()) for name in ("Attn", "FFN"))
        return nn.ModuleList(halves)

    roles = find_roles(module(layers=listed(pair, 2)))
    assert list(roles["attention"]) == ["layers.0.0", "layers.1.0"]
    assert list(roles["mlp"]) == ["layers.0.1", "layers.1.1"]
    assert roles["block"] == roles["attention"] | roles["mlp"]


def test_each_expert_in_a_list_has_the_role():
    model = module(layers=listed(expert_block))
    assert list(find_roles(model)["experts"]) == paths(model, r".*experts\.\d")


@pytest.mark.parametrize(
    ("name", "targets"), [("llama", "all-linear"), ("chain", r"\d\.0"), ("unet", r".*\.[03]")]
)
def test_adapters_change_no_role(name, targets):
    peft = pytest.importorskip("peft")
    model = zoo.build(name).model
    before = find_roles(model)
    assert find_roles(peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets))) == before


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_part_does_not_hide_the_blocks():
    model = nn.Sequential(torchscript.script(head()), block(), block())
    assert list(find_blocks(model)) == ["1", "2"]


def test_parametrized_weights_change_no_role():
    model = zoo.build("unet").model
    before = find_roles(model)
    for layer in [each for each in model.modules() if isinstance(each, nn.Conv2d)]:
        nn.utils.parametrizations.weight_norm(layer)
    assert find_roles(model) == before


def test_attention_is_paired_only_where_a_block_has_several():
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16), 2)
    assert list(find_roles(decoder)["paired_attention"]) == paths(decoder, r".*\.(self|multihead)_attn")
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    assert find_roles(encoder)["paired_attention"] == {}
