"""A workload's network in PyTorch, with channels last."""

import torch
from torch.nn import functional

ACTIVATIONS = {"identity": lambda x: x, "relu": functional.relu, "elu": functional.elu}


class Model(torch.nn.Module):
    def __init__(self, operations, dice_weight):
        super().__init__()
        self.dice_weight = dice_weight
        self.operations = [operation._replace(arrays=()) for operation in operations]
        self.layers = torch.nn.ModuleList(map(create_layer, operations))

    def forward(self, x, classes):
        levels = [x]
        for operation, layer in zip(self.operations, self.layers, strict=True):
            inputs = [levels[source] for source in operation.sources]
            if operation.kind == "Concatenation":
                x = torch.cat(inputs, dim=1)
            elif operation.kind == "Sum":
                x = inputs[0] + inputs[1]
            else:
                x = ACTIVATIONS[operation.activation](layer(inputs[0]))
            levels.append(functional.dropout(x, operation.dropout) if operation.dropout else x)
        loss = functional.cross_entropy(levels[-1], classes, ignore_index=-1)
        if self.dice_weight:
            loss = loss + self.dice_weight * compute_dice_loss(levels[-1], classes[:, None])
        return loss


def compute_dice_loss(logits, classes):
    targets = classes == torch.arange(logits.shape[1])[:, None, None]
    probabilities = logits.softmax(dim=1) * (classes >= 0)
    intersections = (probabilities * targets).sum(dim=(0, 2, 3))
    sizes = (probabilities + targets).sum(dim=(0, 2, 3))
    return 1 - ((2 * intersections + 1) / (sizes + 1)).mean()


def create_layer(operation):
    arrays = [torch.tensor(array) for array in operation.arrays]
    if operation.kind == "MaxPooling":
        return torch.nn.MaxPool2d(operation.strides)
    if operation.kind == "BatchNormalization":
        return torch.nn.BatchNorm2d(len(arrays[0]), eps=1e-4)
    if not arrays:
        return torch.nn.Identity()
    filter_count, *filter_shape, channel_count = arrays[0].shape
    options = {"stride": operation.strides, "bias": len(arrays) > 1, "device": "meta"}
    options["padding"] = [max(side, 0) for side in operation.padding]
    if operation.kind == "Convolution":
        layer = torch.nn.Conv2d(channel_count, filter_count, filter_shape, **options)
    else:
        layer = torch.nn.ConvTranspose2d(filter_count, channel_count, filter_shape, **options)
    layer.weight = torch.nn.Parameter(arrays[0].permute(0, 3, 1, 2))
    if len(arrays) > 1:
        layer.bias = torch.nn.Parameter(arrays[1])
    crop = min(*operation.padding, 0)
    return torch.nn.Sequential(torch.nn.ZeroPad2d(crop), layer) if crop else layer


class Trainer:
    def __init__(self, workload, *, is_compiled=True):
        model = Model(workload.list_operations(), workload.settings.dice_weight)
        model = model.to(memory_format=torch.channels_last)
        filters = [value for value in model.parameters() if value.ndim > 1]
        groups = [
            {"params": filters, "weight_decay": 2 * workload.settings.l2_penalty},
            {"params": [value for value in model.parameters() if value.ndim == 1]},
        ]
        self.optimizer = torch.optim.Adam(groups, workload.learning_rate, fused=True)
        self.model = torch.compile(model) if is_compiled else model

    def take_step(self, pixels, classes):
        loss = self.model(torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.from_numpy(classes))
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()
