// Every optimizer: the function of worker/optim/rules/ that makes it, and then its OptimizerKind.
// Whoever includes this defines OPTIMIZER.

OPTIMIZER(adamw, {"adamw_torch_fused", "adamw_torch", "adamw_apex_fused", "paged_adamw_32bit"}, kTwoFloats)
OPTIMIZER(adamw_8bit, {"adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"}, kTwoBytes)
OPTIMIZER(adafactor, {"adafactor"}, kFactors)
OPTIMIZER(galore_adamw, {"galore_adamw"}, kTwoFloats, of_galore)
OPTIMIZER(galore_adamw_8bit, {"galore_adamw_8bit"}, kTwoBytes, of_galore)
OPTIMIZER(galore_adafactor, {"galore_adafactor"}, kFactors, of_galore)
OPTIMIZER(schedule_free_adamw, {"schedule_free_adamw"}, kTwoFloats, {{"r", 0.0}, {"weight_lr_power", 2.0}})
OPTIMIZER(schedule_free_radam, {"schedule_free_radam"}, kTwoFloats, {{"r", 0.0}, {"weight_lr_power", 2.0}})
OPTIMIZER(sgd, {"sgd"}, kMomentum, {{"momentum", 0.0}, {"dampening", 0.0}, {"nesterov", false}})
