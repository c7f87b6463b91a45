"""What all output formats share: staging, the layout of files, the manifest and publishing. Private."""
