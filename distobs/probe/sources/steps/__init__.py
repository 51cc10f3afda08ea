"""Steps and their phases. The hooks on loaders, modules, autograd and optimizers move the training thread's clock."""
