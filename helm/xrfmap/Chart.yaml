apiVersion: v2
name: xrfmap
description: A Dask scheduler and GPU or CPU workers that process X-ray fluorescence maps
type: application
version: 0.2.0
appVersion: "0.2.0"
kubeVersion: ">=1.25.0-0"
keywords: [xrf, synchrotron, dask, gpu]
