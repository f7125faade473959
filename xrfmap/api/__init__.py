"""The functions behind `import xrfmap` and the commands."""
