import h5py
import numpy as np
import pytest

from xrfmap import ops


@pytest.mark.parametrize("as_uint16", [False, True])
@pytest.mark.parametrize("block", [None, (7, 12)])
def test_the_nsls2_map_gives_pyxrfs_result(run, real_data, as_uint16, block):
    source = real_data / "nsls2/scan2D_16411_1.h5"
    if as_uint16:
        with h5py.File(source) as file:
            source = file["xrfmap/detsum/counts"][...].astype(np.uint16)
    fit = ops.Fit(model=real_data / "nsls2/scan2D_16411_params.json", method="nnls")
    elements = run(source, {"elements": fit}, block=block)["elements"].load()
    stored = np.load(real_data / "nsls2/scan2D_16411_pyxrf_result.npz")
    assert {"Cr_K", "Cu_K", "Au_L"} < set(elements.component.values)
    for name in elements.component.values:
        difference = np.abs(elements.sel(component=name) - stored[name]).max()
        assert difference <= 1e-3 * stored[name].max(), name
