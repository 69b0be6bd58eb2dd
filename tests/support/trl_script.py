"""Train with TRL's SFT and DPO trainers, in eager and compiled. All that could change a graph is left at its default.

usage: python -m support.trl_script FOLDER
"""

import json
import sys

import datasets
import tokenizers
import torch
import transformers
import trl
from support import DEVICE, without_codegen
from support.attention import flex_anywhere
from torch._inductor import compile_fx

WORDS = [f"w{number}" for number in range(97)]


def text(length):
    return "".join(f" {WORDS[at]}" for at in torch.randint(2, len(WORDS), (length,)))


def losses(kind, folder, compiled):
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(len(WORDS)), strict=True)), "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    answers = ["completion"] if kind == "sft" else ["chosen", "rejected"]
    rows = [{"prompt": text(3)} | {answer: text(2 + at) + " " for answer in answers} for at in range(8)]
    trainer, settings = (trl.SFTTrainer, trl.SFTConfig) if kind == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    run = {"max_steps": 3, "learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    settings = settings(folder, use_cpu=DEVICE == "cpu", torch_compile=compiled, **run)
    trainer = trainer(folder, args=settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history[:3]]


if __name__ == "__main__":
    if DEVICE == "cpu":  # C++ would take minutes.
        compile_fx.compile_fx = lambda graph, inputs, **options: without_codegen(graph, inputs)
        flex_anywhere().start()
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # See docs/training.md.
    runs = {kind: [losses(kind, sys.argv[1], compiled) for compiled in (False, True)] for kind in ("sft", "dpo")}
    print(json.dumps(runs))
