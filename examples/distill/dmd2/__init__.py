"""Distribution matching distillation with an adversarial head. Start at `module`."""
