name: Set up thaw
description: Opens the runner's KVM, and puts thaw on the PATH. The programs and the guest's files are cached.

outputs:
  prefix:
    description: The installation, for THAW_PREFIX or CMAKE_PREFIX_PATH.
    value: ${{ steps.keys.outputs.prefix }}

runs:
  using: composite
  steps:
    - name: Open KVM
      shell: bash
      run: '"$GITHUB_ACTION_PATH/run" open-kvm'

    - name: Name the caches
      id: keys
      shell: bash
      run: '"$GITHUB_ACTION_PATH/run" keys >>"$GITHUB_OUTPUT"'

    - name: Cache the guest's files
      uses: actions/cache@v4
      with:
        key: thaw-guest-${{ steps.keys.outputs.guest }}
        path: |
          ~/.cache/thaw/kernel-*
          ~/.cache/thaw/image-*

    - name: Cache the programs
      uses: actions/cache@v4
      with:
        key: thaw-programs-${{ steps.keys.outputs.programs }}
        path: ${{ steps.keys.outputs.programs-folder }}

    - name: Install thaw
      shell: bash
      run: '"$GITHUB_ACTION_PATH/run" install'
