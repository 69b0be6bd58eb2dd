"""Train an unmodified Hugging Face Llama for a few steps. Needs `transformers`; downloads nothing."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import inductor_ext

device = "cuda" if torch.cuda.is_available() else "cpu"
config = LlamaConfig(
    vocab_size=1024, hidden_size=64, intermediate_size=256, num_hidden_layers=1, num_attention_heads=2, use_cache=False
)
torch.manual_seed(0)
model = LlamaForCausalLM(config).to(device)
tokens = torch.randint(config.vocab_size, (4, 32), device=device)

# `inductor_ext.backend` would decline what does not pay, which at this size is most of it.
backend = inductor_ext.Backend(force=True)
print(backend.explain(model, input_ids=tokens, labels=tokens))

compiled = torch.compile(model, backend=backend)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for step in range(5):
    loss = compiled(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
