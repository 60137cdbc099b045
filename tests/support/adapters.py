"""Tiny LoRA adapters, as PEFT saves them."""

import torch


def trained(model, folder, **options):
    import peft

    settings = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], **options})
    adapted, random = peft.get_peft_model(model, settings), torch.Generator().manual_seed(2)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=random)
    adapted.save_pretrained(folder)
    return adapted.eval()
