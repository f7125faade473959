"""One spectrum in each format: 0, 5, 70 and 9 at -10 + 20 eV a channel, live 9.5 of 10 s."""

_EMSA = "#FORMAT      : EMSA/MAS spectral data file\n#NPOINTS     : 4.0\n#SIGNALTYPE  : EDS\n"
_TIMES = "#LIVETIME  -s: 9.5\n#REALTIME  -s: 10\n"
FORMATS = {
    "qxas": "$SPEC_ID:\nFe\n$MEAS_TIM:\n9.5 10\n$DATA:\n 1 3\n 5. 70.\n 9.\n$ENER_FIT:\n-10 20\n",
    "ortec": (
        "$MEAS_TIM:\n9.5 10\n$DATA:\n0 3\n0\n5\n70\n9\n$ROI:\n0\n$ENER_FIT:\n0 0\n"
        "$MCA_CAL:\n3\n-1.0E-002 2.0E-002 0.0E+000 keV\n"
    ),
    "spec": "#S 1\n#@CHANN 3 1 3 1\n#@CALIB -0.01 0.02 0\n#@CTIME 10 9.5 10\n@A 5 70\\\n 9\n",
    "amptek": (
        "<<PMCA SPECTRUM>>\nLIVE_TIME - 9.5\nREAL_TIME - 10.0\n<<CALIBRATION>>\nLABEL - keV\n"
        "100 1.99\n300 5.99\n<<ROI>>\n1 2\n<<DATA>>\n0\n5\n70\n9\n<<END>>\n<<DPP STATUS>>\nA: 1\n"
    ),
    "emsa": (
        f"{_EMSA}#NCOLUMNS    : 2\n#XUNITS      : keV\n#DATATYPE    : Y\n#XPERCHAN    : 0.02\n"
        f"#OFFSET      : -0.01\n{_TIMES}#SPECTRUM    :\n0.0, 5.0,\n70.0, 9.0,\n#ENDOFDATA   :\n"
    ),
    "emsa_xy": (
        f"{_EMSA}#NCOLUMNS    : 2\n#XUNITS      : eV\n#DATATYPE    : XY\n{_TIMES}"
        "#SPECTRUM    : starts here\n-10., 0, 10., 5\n30., 70, 50., 9\n#ENDOFDATA   :\n"
    ),
    "pixl": (
        f"{_EMSA}#NCOLUMNS : 2   columns\n#XUNITS : eV\n#DATATYPE : YY  (two detectors)\n"
        "#XPERCHAN : 20, 30 eV per channel\n#OFFSET : -10,0\teV\n#LIVETIME : 9.5, 8\n"
        "#REALTIME : 10, 10\n##ANODE : 45\n#BEAMKV : 28.00\n#SPECTRUM :\n0, 1\n5, 2\n70, 3\n9, 4\n"
    ),
    "gsecars": (
        "VERSION: 3.1\nELEMENTS: 2\nCHANNELS: 4\nREAL_TIME: 10 10\nLIVE_TIME: 9.5 8\n"
        "CAL_OFFSET: -1.0e-002 0\nCAL_SLOPE: 2.0e-002 0.03\nCAL_QUAD: 0 0\n"
        'ENVIRONMENT: 13IDA:E:Energy.VAL="11800.0" (Mono Energy)\nDATA: \n0 1\n5 2\n70 3\n9 4\n'
    ),
    "spx": """<?xml version="1.0" encoding="WINDOWS-1252"?>
<TRTSpectrum><ClassInstance Type="TRTSpectrum"><TRTHeaderedClass>
<ClassInstance Type="TRTSpectrumHardwareHeader">
<RealTime>10000</RealTime><LifeTime>9500</LifeTime></ClassInstance>
<ClassInstance Type="TRTXrfHeader"><Voltage>50</Voltage><Anode>42</Anode></ClassInstance>
</TRTHeaderedClass><ClassInstance Type="TRTSpectrumHeader"><ChannelCount>4</ChannelCount>
<CalibAbs>-1E-2</CalibAbs><CalibLin>2,0E-2</CalibLin></ClassInstance>
<ChildClassInstances><ClassInstance Type="TRTSpectrum" Name="Background">
<Channels>1,1,1,1</Channels></ClassInstance></ChildClassInstances>
<Channels>0,5,70,9</Channels></ClassInstance></TRTSpectrum>
""",
}
ABSORPTION = """# XDI/1.0
# Column.1: energy eV
# Column.2: itrans
# Column.3: i0
# Column.4: ifluor
# Element.symbol: Fe
# Element.edge: K
#---
# energy itrans i0 ifluor
7100 50 100 1
7110 25 100 2
7120 20 100 3
"""
