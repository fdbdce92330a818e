"""Whole programs as users write them with popular libraries, on tiny random models and inputs of changing size.

Each takes a `run`. It passes its models through `run.compile`, and the results of each step to `run.step`.
"""

import random
import tempfile

import numpy
import pytest
import tokenizers
import torch
import transformers

STEPS = 30

SPECIAL = {"pad_token": "<pad>", "eos_token": "<eos>", "unk_token": "<unk>"}
WORDS = [f"w{number}" for number in range(45)]
VOCABULARY = len(SPECIAL) + len(WORDS)
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokenizer(**options):
    ids = {token: number for number, token in enumerate([*SPECIAL.values(), *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **SPECIAL, **options)


def text(least=2, most=20):
    return "".join(f" {word}" for word in random.choices(WORDS, k=random.randint(least, most)))


def llama():
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, eos_token_id=1, bos_token_id=None, **SIZES)
    return transformers.LlamaForCausalLM(config)


def descend(model, loss):
    """The norm of the gradients stands for them all. The weights move little, so that rounding does not grow."""
    model.zero_grad()
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.SGD(model.parameters(), 1e-3).step()
    return loss.detach(), norm


def train_with_trl(run, method, rows, options, **arguments):
    """With TRL's defaults, which include gradient checkpointing."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

    class Steps(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                run.step(torch.tensor([logs["loss"], logs["grad_norm"]]))

    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{method}Config")(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=8,
            learning_rate=0.05,
            optim="sgd",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            bf16=False,
            **options,
        )
        if method == "DPO":
            arguments["ref_model"] = run.compile(llama())
        getattr(trl, f"{method}Trainer")(
            model=run.compile(llama()),
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer(),
            callbacks=[Steps()],
            **arguments,
        ).train()


def supervised_fine_tuning(run):
    train_with_trl(run, "SFT", [{"text": text()} for _ in range(8 * STEPS)], {})


def preference_tuning(run):
    rows = [{"prompt": text(), "chosen": text(), "rejected": text()} for _ in range(8 * STEPS)]
    train_with_trl(run, "DPO", rows, {})


def reinforcement_learning(run):
    def reward(completions, **kwargs):
        return [float(completion.count("1")) for completion in completions]

    options = {"num_generations": 2, "max_completion_length": 12}
    train_with_trl(run, "GRPO", [{"prompt": text()} for _ in range(4 * STEPS)], options, reward_funcs=reward)


def sentence_embeddings(run):
    library = pytest.importorskip("sentence_transformers")
    with tempfile.TemporaryDirectory() as folder:
        transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **SIZES)).save_pretrained(folder)
        tokenizer(model_max_length=64).save_pretrained(folder)
        model = run.compile(library.SentenceTransformer(folder, device="cpu", local_files_only=True))
    for _ in range(STEPS):
        sentences = [text() for _ in range(random.randint(1, 20))]
        run.step(torch.from_numpy(model.encode(sentences, batch_size=4, normalize_embeddings=True)))


def text_to_image(run):
    diffusers = pytest.importorskip("diffusers")
    shared = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
        **shared,
    )
    vae = diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **shared
    )
    config = transformers.CLIPTextConfig(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=2, eos_token_id=1, **SIZES)
    pipeline = diffusers.StableDiffusionPipeline(
        vae=run.compile(vae.eval()),
        text_encoder=run.compile(transformers.CLIPTextModel(config).eval()),
        tokenizer=tokenizer(model_max_length=24),
        unet=run.compile(unet.eval()),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    pipeline.set_progress_bar_config(disable=True)
    for _ in range(STEPS):
        height, width = random.choices((16, 24, 32), k=2)
        prompts = [text() for _ in range(random.randint(1, 3))]
        images = pipeline(prompts, height, width, num_inference_steps=random.randint(2, 4), output_type="pt").images
        run.step(images)


def detection_with_matching(run):
    pytest.importorskip("scipy")
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.DetrConfig(backbone_config=backbone, d_model=16, num_queries=8, num_labels=4, **sizes)
    model = run.compile(transformers.DetrForObjectDetection(config).train())
    for _ in range(STEPS):
        height, width = random.randint(32, 64), random.randint(32, 64)
        mask = torch.ones(2, height, width, dtype=torch.long)
        mask[1, random.randint(24, height) :] = 0
        counts = [random.randint(1, 6) for _ in mask]
        labels = [{"class_labels": torch.randint(4, (n,)), "boxes": 0.2 + 0.4 * torch.rand(n, 4)} for n in counts]
        run.step(descend(model, model(torch.randn(2, 3, height, width), mask, labels=labels).loss))


def speech_with_dropped_layers(run):
    config = transformers.Wav2Vec2Config(
        **{**SIZES, "num_hidden_layers": 8},
        vocab_size=VOCABULARY,
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        ctc_loss_reduction="mean",
        layerdrop=0.2,
    )
    model = run.compile(transformers.Wav2Vec2ForCTC(config).train())
    for _ in range(STEPS):
        length, words = random.randint(300, 600), random.randint(3, 9)
        mask = torch.arange(length) < torch.tensor([[length], [random.randint(200, length)]])
        labels = torch.randint(1, VOCABULARY, (2, words))
        labels[1, random.randint(2, words) :] = -100
        run.step(descend(model, model(torch.randn(2, length) * mask, mask.long(), labels=labels).loss))


def images_and_text(run):
    start, image, end = range(VOCABULARY, VOCABULARY + 3)
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    ids = {"vocab_size": VOCABULARY + 4, "bos_token_id": None, "eos_token_id": 1}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**SIZES, **ids, "num_key_value_heads": 1, "rope_parameters": rope},
        vision_config={
            "depth": 2,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": 16,
            "patch_size": 2,
            "window_size": 8,
            "fullatt_block_indexes": [1],
        },
        vision_start_token_id=start,
        image_token_id=image,
        vision_end_token_id=end,
        video_token_id=end + 1,
    )
    model = run.compile(transformers.Qwen2_5_VLForConditionalGeneration(config).train())
    for _ in range(STEPS):
        rows, columns = 2 * random.randint(2, 7), 2 * random.randint(2, 7)
        before, after = (random.choices(range(3, VOCABULARY), k=random.randint(2, 8)) for _ in range(2))
        tokens = torch.tensor([[*before, start, *[image] * (rows * columns // 4), end, *after]])
        output = model(
            input_ids=tokens,
            attention_mask=torch.ones_like(tokens),
            mm_token_type_ids=(tokens == image).int(),
            pixel_values=torch.randn(rows * columns, 3 * 2 * 2 * 2),
            image_grid_thw=torch.tensor([[1, rows, columns]]),
            labels=tokens.masked_fill(tokens >= VOCABULARY, -100),
        )
        run.step(descend(model, output.loss))


def detection_with_proposals(run):
    detection = pytest.importorskip("torchvision.models.detection")
    from torchvision import ops

    class Backbone(torch.nn.Module):
        out_channels = 8

        def __init__(self):
            super().__init__()
            self.fine = ops.Conv2dNormActivation(3, 8, stride=4)
            self.coarse = ops.Conv2dNormActivation(8, 8, stride=2)
            self.pyramid = ops.FeaturePyramidNetwork([8, 8], 8)

        def forward(self, images):
            fine = self.fine(images)
            return self.pyramid({"0": fine, "1": self.coarse(fine)})

    detector = detection.FasterRCNN(
        Backbone(),
        min_size=64,
        max_size=128,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator(((16,), (48,)), ((0.5, 1.0, 2.0),) * 2),
        rpn_pre_nms_top_n_test=40,
        rpn_post_nms_top_n_test=20,
        box_roi_pool=ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=32, canonical_level=3),
        box_head=detection.faster_rcnn.TwoMLPHead(8 * 9, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 4),
        box_score_thresh=0.2,
    )
    # Scores that are far apart keep their order when they are rounded.
    torch.nn.init.normal_(detector.rpn.head.cls_logits.weight, std=10)
    model = run.compile(detector.eval())
    for _ in range(STEPS):
        images = [torch.rand(3, random.randint(50, 100), random.randint(50, 100)) for _ in range(2)]
        with torch.no_grad():
            run.step(model(images))


PROGRAMS = [
    supervised_fine_tuning,
    preference_tuning,
    reinforcement_learning,
    sentence_embeddings,
    text_to_image,
    detection_with_matching,
    speech_with_dropped_layers,
    images_and_text,
    detection_with_proposals,
]


def seed():
    random.seed(0)
    numpy.random.seed(0)
    torch.manual_seed(0)
