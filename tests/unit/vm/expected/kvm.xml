<domain type="kvm" xmlns:qemu="http://libvirt.org/schemas/domain/qemu/1.0">
  <name>sbx</name>
  <uuid>5b7d3c1e-0a4f-4d62-9e57-736278766d00</uuid>
  <memory unit="MiB">4096</memory>
  <vcpu>2</vcpu>
  <memoryBacking>
    <source type="file" />
    <access mode="shared" />
  </memoryBacking>
  <os>
    <type arch="x86_64" machine="microvm">hvm</type>
    <kernel>/sandbox/vmlinuz</kernel>
    <initrd>/run/one/initramfs</initrd>
    <cmdline>console=ttyS0 reboot=t tsc=reliable no_timer_check no5lvl quiet panic=-1 cryptomgr.notests swiotlb=noforce init_on_alloc=0 page_reporting.page_reporting_order=4 transparent_hugepage=madvise</cmdline>
  </os>
  <features>
    <acpi />
    <pmu state="off" />
  </features>
  <cpu mode="host-passthrough" check="none">
    <feature policy="disable" name="vmx" />
    <feature policy="disable" name="svm" />
  </cpu>
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>destroy</on_reboot>
  <on_crash>destroy</on_crash>
  <devices>
    <emulator>/cache/emulator</emulator>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="qcow2" discard="unmap" error_policy="enospace" />
      <source file="/sandbox/disks/top.qcow2" />
      <target dev="vda" bus="virtio" />
      <backingStore type="file">
        <format type="qcow2" />
        <source file="/sandbox/disks/image.qcow2" />
        <backingStore />
      </backingStore>
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/sandbox/layers/claude.img" />
      <target dev="vdb" bus="virtio" />
      <serial>slot0</serial>
      <readonly />
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/run/one/blank" />
      <target dev="vdc" bus="virtio" />
      <serial>slot1</serial>
      <readonly />
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/run/one/blank" />
      <target dev="vdd" bus="virtio" />
      <serial>slot2</serial>
      <readonly />
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/run/one/blank" />
      <target dev="vde" bus="virtio" />
      <serial>slot3</serial>
      <readonly />
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/run/one/blank" />
      <target dev="vdf" bus="virtio" />
      <serial>slot4</serial>
      <readonly />
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/run/one/blank" />
      <target dev="vdg" bus="virtio" />
      <serial>slot5</serial>
      <readonly />
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/run/one/blank" />
      <target dev="vdh" bus="virtio" />
      <serial>slot6</serial>
      <readonly />
    </disk>
    <disk type="file" device="disk">
      <address type="virtio-mmio" />
      <driver name="qemu" type="raw" queues="1" />
      <source file="/run/one/blank" />
      <target dev="vdi" bus="virtio" />
      <serial>slot7</serial>
      <readonly />
    </disk>
    <controller type="usb" model="none" />
    <controller type="virtio-serial" ports="3">
      <address type="virtio-mmio" />
    </controller>
    <channel type="unix">
      <source mode="bind" path="/run/one/data.sock" />
      <target type="virtio" name="sbx.data" />
    </channel>
    <channel type="unix">
      <source mode="bind" path="/run/one/sync.sock" />
      <target type="virtio" name="sbx.sync" />
    </channel>
    <serial type="unix">
      <source mode="bind" path="/run/one/console.sock" />
      <target type="isa-serial" port="0" />
    </serial>
    <memballoon model="virtio" freePageReporting="on">
      <address type="virtio-mmio" />
    </memballoon>
    <rng model="virtio">
      <address type="virtio-mmio" />
      <backend model="random">/dev/urandom</backend>
    </rng>
    <filesystem type="mount">
      <address type="virtio-mmio" />
      <driver type="virtiofs" queue="1024" />
      <source socket="/run/one/share.sock" />
      <target dir="share" />
    </filesystem>
  </devices>
  <qemu:commandline>
    <qemu:arg value="-machine" />
    <qemu:arg value="rtc=on" />
    <qemu:env name="SBX_JAIL" value="/run/one/jail.sh" />
  </qemu:commandline>
  <qemu:capabilities>
    <qemu:del capability="cpu-unavailable-features" />
  </qemu:capabilities>
</domain>
