# The model of the maps that `xrfmap simulate` writes. `xrfmap calibrate` makes one for your own.
# The calibration and the beam's energy are read from the map's file.
resolution: {noise: 0.1, fano: 0.114}
range: [1.0, 16.35]
lines: [Al_K, Si_K, P_K, S_K, Cl_K, Ar_K, K_K, Ca_K, Ti_K, V_K, Cr_K, Mn_K, Fe_K, Co_K, Ni_K, Cu_K,
        Zn_K, Ga_K, As_K, Rb_K, Sr_K, Ba_L, Au_L, Pb_L]
