# Tries sbx under KVM. No job falls back to emulation.
name: KVM

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: kvm-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  SBX_SETUP_YES: "1"

jobs:
  ubuntu:
    name: ${{ matrix.task }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 240
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-26.04]
        task: [first-run, tests, benchmarks]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The runner is left as it comes: the set-up must get KVM and user namespaces by itself.
      # Tests and benchmarks have settings of their own, which choose KVM wherever this step has found it.
      - name: Set up, and require KVM
        run: .github/require-kvm
      - name: Follow the README, and run sbx doctor --full
        if: matrix.task == 'first-run'
        run: .github/first-run "$RUNNER_TEMP/reports"
      # Tests get Kubernetes and a few other programs through it.
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.task == 'tests'
      - name: Run the VM tests, the slow ones too
        if: matrix.task == 'tests'
        run: scripts/test tests/vm -m "" -ra --junitxml "$RUNNER_TEMP/reports/tests.xml"
      - name: Run the benchmarks
        if: matrix.task == 'benchmarks'
        run: |
          mkdir -p "$RUNNER_TEMP/reports"
          scripts/benchmark | tee "$RUNNER_TEMP/reports/benchmarks.md" "$GITHUB_STEP_SUMMARY"
          grep -q '^KVM;' "$RUNNER_TEMP/reports/benchmarks.md"
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: ${{ matrix.task }}-${{ matrix.runner }}
          path: ${{ runner.temp }}/reports

  container:
    name: first-run on ${{ matrix.image }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - image: fedora
            install: dnf install -y
          - image: archlinux
            install: pacman -Syu --noconfirm
    env:
      IMAGE: ${{ matrix.image }}
      INSTALL: ${{ matrix.install }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Start a container that has a user with sudo
        run: |
          # The container shares Ubuntu's kernel. Fedora's and Arch's have no such restriction.
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          docker run --detach --init --name host --device /dev/kvm --device /dev/net/tun \
            --security-opt seccomp=unconfined --security-opt apparmor=unconfined \
            --security-opt systempaths=unconfined --volume /home "$IMAGE" sleep infinity
          docker cp . host:/opt/sbx
          docker exec --interactive --env INSTALL host bash -eu <<'END'
          $INSTALL sudo </dev/null
          useradd --create-home user
          echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
          chown -R user: /opt/sbx
          # Ubuntu's AppArmor profile for unix_chkpwd keeps sudo from reading a file of mode 000.
          chmod u+r /etc/shadow
          END
      - name: Set up, and require KVM
        run: docker exec --user user --env SBX_SETUP_YES host /opt/sbx/.github/require-kvm
      - name: Follow the README, and run sbx doctor --full
        run: docker exec --user user host /opt/sbx/.github/first-run /home/user/reports
      - name: Copy the report out
        if: ${{ !cancelled() }}
        run: docker cp host:/home/user/reports "$RUNNER_TEMP/reports"
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: first-run-${{ matrix.image }}
          path: ${{ runner.temp }}/reports
