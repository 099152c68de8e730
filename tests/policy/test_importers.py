"""Each imported policy goes through `assign`, and is compared with the peer's rule restated as a loop."""

import fnmatch
import itertools
import json

import pytest
from torch import nn

from ckconf import PolicyError, load_policy
from ckconf.policy import Keep
from ckconf.policy.importers import import_config
from ckconf.transform import assign

DEPTH = 12
ALL = list(range(DEPTH))


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return self.down(self.up(x))


class Attention(Part):
    def __init__(self):
        super().__init__()
        self.q_norm = nn.LayerNorm(2)


class FeedForward(Part):
    pass


class SparseMoeBlock(Part):
    pass


class Block(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(2), Attention()
        self.norm2, self.feed_forward = nn.LayerNorm(2), SparseMoeBlock() if sparse else FeedForward()

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.feed_forward(self.norm2(x))


MODEL = nn.ModuleDict({"blocks": nn.ModuleList(Block(sparse=n >= 10) for n in ALL), "norm": nn.LayerNorm(2)})


@pytest.fixture
def imported(write):
    """The regions that a peer's file gives on MODEL, by path, and the notes. It goes through YAML."""

    def regions_and_notes(name, text, **options):
        result = import_config(write(name, text), **options)
        assignment = assign(MODEL, load_policy(write("imported.yaml", result.to_yaml())))
        regions = {p.name: (p.rule, p.spec) for p in assignment.placements if p.spec}
        return regions, "\n".join(result.notes)

    return regions_and_notes


def paths(indices, *parts):
    return {".".join(["blocks", str(n), *part.split()]) for n in indices for part in parts or [""]}


def treatments(regions):
    return {(rule.mode, rule.offload) for rule, _ in regions.values()}


def groups(regions):
    runs = itertools.groupby(regions, lambda path: getattr(regions[path][1].group, "name", path))
    return [[int(path.split(".")[1]) for path in run] for _, run in runs]


def chunks(size):
    return [ALL[start : start + size] for start in range(0, DEPTH, size)]


def by_running_count(frequency):
    """torchtitan and torchtune count the layers from 1 as they wrap them."""
    return [layer for count, layer in enumerate(ALL, 1) if not frequency or count % frequency == 0]


def titan(section):
    return f"""
        [job]
        dump_folder = "./outputs"
        started = 2025-01-01
        [checkpoint]
        enable = true
        [float8]
        precompute_float8_dynamic_scale_for_fsdp = true
        [activation_checkpoint]
        {section}
    """


@pytest.mark.parametrize("frequency", [0, 1, 2, 5])
def test_torchtitan_every_nth_layer(imported, frequency):
    regions, notes = imported("t.toml", titan(f'mode = "selective"\nselective_ac_option = "{frequency}"'))
    assert regions.keys() == paths(by_running_count(frequency))
    assert (treatments(regions), notes) == ({("full", "none")}, "")


@pytest.mark.parametrize(
    ("section", "layers", "note"),
    [
        ("", by_running_count(2), ""),
        ('mode = "full"\nselective_ac_option = "op"\nearly_stop = true', ALL, "early_stop"),
        ('mode = "full"\npreserve_rng_state = false', ALL, "preserve_rng_state"),
        ('mode = "none"', [], "nothing"),
        ('mode = "memory_budget"\nmemory_budget = 0.4', [], "memory_budget = 0.4"),
    ],
)
def test_torchtitan_modes(imported, section, layers, note):
    regions, notes = imported("t.toml", titan(section))
    assert regions.keys() == paths(layers)
    assert note in notes


def test_torchtitan_per_op(imported):
    regions, _ = imported("t.toml", titan('mode = "selective"\nselective_ac_option = "op"'))
    assert regions.keys() == paths(ALL)
    assert regions["blocks.0"][0].keep == (
        Keep(ops=("attention", "collective")),
        Keep(ops=("matmul",), every=2),
    )


def test_a_file_with_several_configs_needs_a_section(imported):
    registry = """
        def small():
            return Trainer.Config(activation_checkpoint=SelectiveAC.Config())
        def large():
            return Trainer.Config(activation_checkpoint=FullAC.Config())
        def tiny():
            config = small()
            config.activation_checkpoint = None
    """
    with pytest.raises(PolicyError, match="--section"):
        imported("registry.py", registry)
    found = [
        treatments(imported("registry.py", registry, section=name)[0]) for name in ("small", "large", "tiny")
    ]
    assert found == [{("selective", "none")}, {("full", "none")}, set()]


def tune(keys):
    return "model:\n  _component_: models.llama\ncheckpointer:\n  output_dir: ${output_dir}\n" + keys


@pytest.mark.parametrize(
    ("keys", "layers", "offload"),
    [
        ("enable_activation_checkpointing: True", ALL, "none"),
        ("enable_activation_checkpointing: True\nenable_activation_offloading: True", ALL, "cpu"),
        ("enable_activation_checkpointing: False", [], None),
        (
            "enable_activation_checkpointing: False\nac_mode: selective\nac_option: 3",
            by_running_count(3),
            "none",
        ),
        ("ac_mode: full\nac_option: 3", ALL, "none"),
        ("", [], None),
    ],
)
def test_torchtune(imported, keys, layers, offload):
    regions, _ = imported("recipe.yaml", tune(keys))
    assert regions.keys() == paths(layers)
    assert treatments(regions) <= {("full", offload)}


def test_torchtune_with_both_switches_checkpoints_nothing_and_says_so(imported):
    regions, notes = imported("r.yaml", tune("enable_activation_checkpointing: True\nac_mode: full"))
    assert not regions
    assert "unset one" in notes


MEGATRON_FORMS = {
    "args.yaml": "MODEL_ARGS:\n  --recompute-granularity: full\n  --recompute-method: {0}\n"
    "  --recompute-num-layers: {1}\n  --save: ${{CHECKPOINT_PATH}}",
    "run.sh": 'N={1}\n# --recompute-method other\nARGS="--recompute-granularity full \\\n'
    '  --recompute-method={0} --recompute-num-layers $N"\ntorchrun pretrain.py $ARGS',
    "nemo.yaml": "# @package _global_\nmodel:\n  data: ???\n  activations_checkpoint_granularity: full\n"
    "  activations_checkpoint_method: {0}\n  activations_checkpoint_num_layers: ${{n}}\nn: {1}",
    "old_nemo.yaml": "activations_checkpoint_method: {0}\nactivations_checkpoint_num_layers: {1}",
    "recipe.py": "recipe.model.config.recompute_granularity = 'full'\n"
    "config = Config(recompute_method='{0}', recompute_num_layers={1})",
}


@pytest.mark.parametrize("name", MEGATRON_FORMS)
@pytest.mark.parametrize("count", [1, 5])
def test_megatron_whole_layers(imported, name, count):
    regions, _ = imported(name, MEGATRON_FORMS[name].format("uniform", count))
    assert groups(regions) == chunks(count)
    regions, notes = imported(name, MEGATRON_FORMS[name].format("block", count))
    assert groups(regions) == [[layer] for layer in ALL if layer < count]
    assert "not carried over" not in notes


@pytest.mark.parametrize(("stages", "virtual"), [(2, "null"), (2, 2), (6, "null")])
def test_megatron_counts_within_each_pipeline_stage(imported, stages, virtual):
    text = f"""
        recompute_granularity: full
        recompute_method: block
        recompute_num_layers: 2
        pipeline_model_parallel_size: {stages}
        virtual_pipeline_model_parallel_size: {virtual}
    """
    per_stage = DEPTH // stages // (1 if virtual == "null" else virtual)
    regions, _ = imported("m.yaml", text, layers=DEPTH)
    assert regions.keys() == paths(layer for stage in chunks(per_stage) for layer in stage[:2])
    assert "pipeline_model_parallel_size" in imported("m.yaml", text)[1]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--recompute-activations", paths(ALL, "attention")),
        ("--recompute-granularity selective --recompute-modules layernorm", paths(ALL, "norm1", "norm2")),
        (
            "--recompute-granularity selective --recompute-modules moe moe_act",
            paths([10, 11], "feed_forward"),
        ),
        ("--recompute-activations --recompute-modules mlp --num-experts 8", paths(range(10), "feed_forward")),
        (
            "--recompute-activations --recompute-modules mlp core_attn",
            paths(ALL, "attention", "feed_forward"),
        ),
        ("--recompute-activations --recompute-modules mlp moe --num-experts 8", paths(ALL, "feed_forward")),
        ("--checkpoint-activations", paths(ALL)),
        ("--cpu-offloading-num-layers 3 --micro-batch-size 1", paths(range(3))),
        ("--offload-modules core_attn expert_fc1", paths(ALL, "attention")),
    ],
)
def test_megatron_parts(imported, flags, expected):
    assert imported("run.sh", f"torchrun pretrain.py {flags} > log")[0].keys() == expected


def test_megatron_names_what_has_no_equivalent(imported):
    regions, notes = imported(
        "m.yaml",
        """
        recompute_granularity: selective
        recompute_modules: "[layernorm mla_up_proj]"
        offload_modules: [attn_norm, mlp_norm, gdp_qkv]
        distribute_saved_activations: true
        """,
    )
    assert {(rule.drop_output, rule.offload) for rule, _ in regions.values()} == {(True, "cpu")}
    assert all(name in notes for name in ("mla_up_proj", "gdp_qkv", "distribute_saved_activations"))


def foundry(target="null", fsdp="activation_checkpointing: true", layers=f"n_layers: {DEPTH}"):
    return f"""
        model:
          {layers}
          activation_checkpointing_target: {target}
        fsdp_config: {{{fsdp}}}
    """


def middle(size):
    start = max((DEPTH - 1) // 2 - size // 2, 0)
    return ALL[start : start + size]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("null", paths(ALL)),
        ("MPTBlock", paths(ALL)),
        ("[grouped_query_attention, mptmlp]", paths(ALL, "attention", "feed_forward")),
        ("FeedForward", paths(range(10), "feed_forward")),
        ("{mptblock: 3}", paths(range(3))),
        ("{mptblock: [3]}", paths([3])),
        ("{mptblock: 'first-2, last-99'}", paths(ALL)),
        ("{mptblock: [0, 40, range-9-99, middle-3]}", paths([0, 9, 10, 11, *middle(3)])),
        ("{mptblock: middle-4}", paths(middle(4))),
        ("{mptblock: first-5, multihead_attention: last-7}", paths(ALL[:5]) | paths(ALL[-7:], "attention")),
        ("{low_precision_layernorm: 'first-1,last-1'}", paths([0, 11], "norm1", "norm2", "attention q_norm")),
    ],
)
def test_llm_foundry_targets(imported, target, expected):
    assert imported("mpt.yaml", foundry(target))[0].keys() == expected


@pytest.mark.parametrize(
    ("fsdp", "expected"),
    [
        ("activation_checkpointing: true", {("reentrant", "none")}),
        ("activation_checkpointing: true, activation_checkpointing_reentrant: false", {("full", "none")}),
        ("activation_checkpointing: false, activation_cpu_offload: true", {("none", "cpu")}),
        ("activation_checkpointing: false", set()),
    ],
)
def test_llm_foundry_modes(imported, fsdp, expected):
    assert treatments(imported("mpt.yaml", foundry(fsdp=fsdp))[0]) == expected


def test_llm_foundry_middle_needs_the_depth(imported):
    text = foundry("{mptblock: middle-2}", layers="name: mpt_causal_lm")
    with pytest.raises(PolicyError, match="--layers"):
        imported("mpt.yaml", text)
    assert imported("mpt.yaml", text, layers=DEPTH)[0].keys() == paths(middle(2))


def olmo(**ac_config):
    return json.dumps({"train_module": {"ac_config": ac_config | {"_CLASS_": "a.Config"}}}, indent="\t")


def test_olmo_core_blocks(imported):
    regions, _ = imported("config.json", olmo(mode="selected_blocks", block_interval=5))
    assert regions.keys() == paths(layer for layer in ALL if layer % 5 == 0)
    assert imported("config.json", olmo())[0].keys() == paths(ALL)
    assert treatments(imported("config.json", olmo(mode="selected_ops"))[0]) == {("selective", "none")}
    assert (
        "activation_memory_budget" in imported("c.json", olmo(mode="budget", activation_memory_budget=0.5))[1]
    )


@pytest.mark.parametrize("globs", [["blocks.*.feed_forward"], ["blocks.[0-3]", "blocks.1?.norm[!1]"]])
def test_olmo_core_globs(imported, globs):
    names = {name for name, _ in MODEL.named_modules() if any(fnmatch.fnmatch(name, glob) for glob in globs)}
    assert imported("config.json", olmo(mode="selected_modules", modules=globs))[0].keys() == names


def test_olmo_core_script_is_read_and_not_run(imported):
    script = """
        raise SystemExit("the script was run")
        def build():
            ac_config = CheckpointingConfig(
                mode=CheckpointingMode.selected_modules,
                modules=[f"blocks.{i}.attention" for i in range(0, 12, 4)],
            )
            return TrainModuleConfig(ac_config=ac_config)
    """
    regions, notes = imported("train.py", script)
    assert regions.keys() == paths([0, 4, 8], "attention")
    assert "not carried over" not in notes


def accelerate(keys):
    return f"compute_environment: LOCAL_MACHINE\nfsdp_config: {{fsdp_offload_params: true, {keys}}}"


@pytest.mark.parametrize("classes", [["Block"], ["Attention", "Block"], []])
def test_accelerate(imported, classes):
    keys = f"fsdp_activation_checkpointing: true, fsdp_transformer_layer_cls_to_wrap: '{','.join(classes)}'"
    regions, notes = imported("default_config.yaml", accelerate(keys))
    named = {name for name, module in MODEL.named_modules() if type(module).__name__ in classes}
    assert (regions.keys(), notes) == (named or paths(ALL), "")


def test_accelerate_off_or_by_size(imported):
    assert not imported("a.yaml", accelerate("fsdp_activation_checkpointing: false"))[0]
    by_size = accelerate("fsdp_activation_checkpointing: true, fsdp_auto_wrap_policy: SIZE_BASED_WRAP")
    assert "fsdp_auto_wrap_policy" in imported("a.yaml", by_size)[1]


def places(regions):
    return {(spec.mode, spec.offload_weights, spec.offload_optimizer) for _, spec in regions.values()}


@pytest.mark.parametrize(
    ("more", "modes"),
    [
        ("", {"none"}),
        ("gradient_checkpointing: true", {"full"}),
        (
            "gradient_checkpointing: true\ngradient_checkpointing_kwargs: {every_n_layers: 2}",
            {"full", "none"},
        ),
    ],
)
def test_axolotl_offloads_the_frozen_weights_of_every_layer(imported, more, modes):
    regions, _ = imported("a.yaml", f"base_model: m\nlayer_offloading: true\n{more}")
    assert regions.keys() == paths(ALL) and places(regions) == {(mode, "cpu", "none") for mode in modes}


@pytest.mark.parametrize(
    ("zero", "stores", "note"),
    [
        ({"stage": 2, "offload_optimizer": {"device": "cpu", "ratio": 0.5}}, ("none", "cpu"), "ratio"),
        ({"stage": 2, "cpu_offload": True}, ("none", "cpu"), "shards nothing"),
        (
            {"stage": 2, "cpu_offload": True, "cpu_offload_param": True},
            ("none", "cpu"),
            "no effect in stage 2",
        ),
        ({"stage": 3, "offload_param": {"device": "cpu"}}, ("cpu", "none"), "only frozen"),
        (
            {"stage": 3, "offload_param": {"device": "nvme"}, "offload_optimizer": {"device": "nvme"}},
            ("disk", "cpu"),
            "the state waits in host memory",
        ),
        ({"stage": 3, "offload_param": {"device": "none"}}, None, "offloads nothing"),
    ],
)
def test_deepspeeds_offloading(imported, zero, stores, note):
    regions, notes = imported("ds.json", json.dumps({"zero_optimization": zero}))
    assert note in notes and places(regions) == ({("none", *stores)} if stores else set())
    assert not stores or regions.keys() >= paths(ALL)


def test_deepspeed(imported):
    config = {"train_batch_size": "auto", "zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    assert not imported("ds.json", json.dumps(config))[0]
    config["activation_checkpointing"] = {"cpu_checkpointing": True, "partition_activations": True}
    regions, notes = imported("ds.json", json.dumps(config))
    assert (regions.keys(), treatments(regions)) == (paths(ALL), {("full", "cpu")})
    assert "selects no modules" in notes and "partition_activations" in notes
    config["pipeline"] = {"activation_checkpoint_interval": 4}
    assert groups(imported("ds.json", json.dumps(config))[0]) == chunks(4)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "", "empty"),
        ("a.yaml", "learning_rate: 1", "--from"),
        ("a.toml", "[activation_checkpoint", "not a valid .toml"),
        ("a.json", '{"pipeline": 1,}', "trailing comma"),
        ("a.py", "Config(activation_checkpoint=OurOwnAC.Config())", "'OurOwnAC'"),
        ("a.py", "def f(", "not a valid .py"),
        ("a.yaml", "recompute_granularity: ful", "a.yaml:1: recompute_granularity: unknown value 'ful'"),
        ("a.yaml", "recompute_granularity: ${oc.env:HOME}", "known only at run time"),
        ("a.yaml", "ac_mode: selective", "needs ac_option"),
        ("a.yaml", foundry("{mptblock: 1}", layers="n_layers: 99999"), "limit of 4096"),
        ("a.yaml", foundry("{mptblock: first}"), "not first-n"),
    ],
)
def test_a_file_that_cannot_be_imported_says_why(imported, name, text, cause):
    with pytest.raises(PolicyError) as caught:
        imported(name, text)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "gradient_checkpointing: true", "no key tells"),
        ("a.yaml", "micro_batch_size: 1\nfsdp_config: {activation_checkpointing: true}", "no key tells"),
        ("a.yaml", "base_model: m\ncutoff_len: 8", "both axolotl and llama-factory"),
        ("a.yaml", "per_device_train_batch_size: 1", "does not say whether"),  # TRL's default differs
        ("a.yaml", "finetuning_type: lora\nexport_dir: merged", "does not say whether"),
        ("a.sh", "trl sft --config sft.yaml --model_name_or_path m", "does not say whether"),
        ("a.sh", ". ./args.sh\npython p.py --num-layers 2 --use-mcore-models", "does not say whether"),
        ("a.sh", 'if [ "$BIG" ]; then\n  A="--recompute-activations"\nfi', "a.sh:2: .* under a condition"),
        ("a.py", "import olmo_core\nconfig = build()", "does not say whether"),
    ],
)
def test_a_file_that_leaves_a_doubt_is_refused(imported, name, text, cause):
    with pytest.raises(PolicyError, match=f"{cause}.*--from"):
        imported(name, text)


def test_naming_the_trainer_takes_its_default(imported):
    text = "per_device_train_batch_size: 1"
    assert not imported("a.yaml", text, peer="transformers")[0]
    assert imported("a.yaml", text, peer="trl")[0].keys() == paths(ALL)


AXOLOTL = "base_model: acme/small\nmicro_batch_size: 2\n"
TRAINER = "per_device_train_batch_size: 1\n"
FACTORY = "finetuning_type: lora\ndo_train: true\n"
FULL, CHUNKED = {"blocks": ("full", "none")}, {"head": ("chunked_loss", "none")}


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.yml", AXOLOTL + "gradient_checkpointing:", {"blocks": ("none", "none")}),
        ("a.yml", AXOLOTL + "gradient_checkpointing: offload", {"blocks": ("full", "cpu")}),
        ("a.yml", AXOLOTL + "gradient_checkpointing: offload_disk", {"blocks": ("full", "disk")}),
        (
            "a.yml",
            AXOLOTL + "gradient_checkpointing: yes\nactivation_offloading: legacy",
            {"blocks": ("full", "cpu")},
        ),
        (
            "a.yml",
            AXOLOTL + "gradient_checkpointing: true\nselective_checkpointing: true",
            {"blocks": ("selective", "none")},
        ),
        ("a.yml", AXOLOTL + "fsdp_config: {fsdp_activation_checkpointing: true}", FULL),
        ("a.yml", AXOLOTL + "plugins: [axolotl.integrations.cce.CutCrossEntropyPlugin]", CHUNKED),
        (
            "a.yml",
            AXOLOTL + "gradient_checkpointing: true\ntiled_mlp: true\nchunked_cross_entropy: true",
            FULL | CHUNKED | {"mlp": ("tiled", "none")},
        ),
        ("a.yaml", TRAINER + "gradient_checkpointing: true\nuse_liger_kernel: true", FULL | CHUNKED),
        (
            "a.yaml",
            TRAINER + "activation_checkpointing: false\nfsdp_config: {activation_checkpointing: true}",
            FULL,
        ),
        (
            "a.yaml",
            "model_name_or_path: m\nuse_peft: true\nactivation_offloading: true",
            {"blocks": ("full", "cpu")},
        ),
        (
            "a.sh",
            "trl sft --model_name_or_path m --no_gradient_checkpointing --loss_type chunked_nll",
            CHUNKED,
        ),
        ("a.yaml", FACTORY + "gradient_checkpointing: false", FULL),
        ("a.yaml", FACTORY + "disable_gradient_checkpointing: true\nenable_liger_kernel: true", CHUNKED),
        (
            "a.yaml",
            FACTORY + "stage: dpo\nenable_liger_kernel: true\nuse_unsloth_gc: true",
            {"blocks": ("full", "cpu")},
        ),
        (
            "a.sh",
            """swift sft --gradient_checkpointing_kwargs '{"use_reentrant":true}'""",
            {"blocks": ("reentrant", "none")},
        ),
        ("a.sh", "swift sft --gradient_checkpointing false --fsdp fsdp2", FULL),
        ("a.sh", "megatron sft --tensor_model_parallel_size 2", {"attention": ("selective", "none")}),
        ("a.yaml", tune("loss: {_component_: torchtune.modules.loss.LinearCrossEntropyLoss}"), CHUNKED),
    ],
)
def test_the_trainers_of_fine_tuning(write, name, text, expected):
    rules = import_config(write(name, text)).policy.rules
    assert {rule.name: (rule.mode, rule.offload) for rule in rules} == expected


def test_tiles_go_inside_the_recomputed_blocks(imported):
    text = AXOLOTL + "gradient_checkpointing: true\ntiled_mlp: true\ntiled_mlp_num_shards: 4"
    regions, notes = imported("a.yml", text)
    assert regions.keys() == paths(ALL) | paths(ALL, "feed_forward") and "tiled_mlp_num_shards" in notes


def test_every_n_layers_takes_the_layers_that_transformers_does(imported):
    script = """
        args = TrainingArguments(
            activation_checkpointing=True,
            activation_checkpointing_kwargs={"every_n_layers": 5, "offload": True},
        )
    """
    regions, _ = imported("train.py", script)
    assert regions.keys() == paths(layer for layer in ALL if layer % 5 == 0)
    assert treatments(regions) == {("full", "cpu")}


BASES = """
    def base():
        return Trainer.Config(activation_checkpoint=FullAC.Config(), loss=ChunkedLossWrapper.Config())
    def usual():
        return Trainer.Config()
    def _switch_off(config, really):
        if not really:
            return
        config.activation_checkpoint = None
"""


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("config = base(); config.training.seq_len = 8", FULL | CHUNKED),
        ("config = usual()", {"blocks": ("selective", "none")}),
        ("config = replace(base(), loss=CrossEntropyLoss.Config())", FULL),
        ("config = base(); _switch_off(config, True)", CHUNKED),
        ("config = base(); _switch_off(config, really=False)", FULL | CHUNKED),
        ("config = elsewhere(); config.activation_checkpoint = FullAC.Config()", FULL),
        ("config = base(); _switch_off(config, is_debugging())", None),
        ("config = base(); elsewhere(config)", None),
        ("config = elsewhere()", None),
        ("config = Trainer.Config(**settings)", None),
        ("config = derived()", None),
    ],
)
def test_torchtitan_configs_that_start_from_another(write, body, expected):
    write("titan/bases.py", BASES)
    header = "import torchtitan\nfrom titan.bases import base, usual, _switch_off\n"
    file = write("titan/mine/registry.py", f"{header}def derived():\n    {body}\n    return config")
    if expected is None:
        with pytest.raises(PolicyError, match=r"only at run time|too deep"):
            import_config(file, section="derived")
    else:
        rules = import_config(file, section="derived").policy.rules
        assert {rule.name: (rule.mode, rule.offload) for rule in rules} == expected
