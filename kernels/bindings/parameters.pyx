"""Operations on a parameter of either type: a PackedMatrix or a NumPy array."""


def zeros_like(parameter):
    if isinstance(parameter, PackedMatrix):
        return PackedMatrix(*parameter.shape)
    return np.zeros_like(parameter)


def copy_to_host(parameter):
    if isinstance(parameter, PackedMatrix):
        return parameter.to_numpy()
    return parameter.copy()


def assign(parameter, values):
    if isinstance(parameter, PackedMatrix):
        parameter.assign(values)
    else:
        parameter[...] = values


def is_finite(parameter):
    if isinstance(parameter, PackedMatrix):
        return parameter.is_finite()
    return bool(np.isfinite(parameter).all())
