<?xml version="1.0" encoding="UTF-8"?>
<SciPass>
  <switch dpid="00000000000000a1" name="border">
    <domain name="R&amp;E" mode="SciDMZ" admin_status="active"
            max_prefixes="24" max_flow_count="400" idle_timeout="120" hard_timeout="600"
            least_specific_prefix_len="22" most_specific_prefix_len="30"
            ipv6least_specific_prefix_len="40" ipv6most_specific_prefix_len="56"
            sensor_min_load_threshold="0.05" whitelist_priority="700">
      <port of_port_id="1" type="lan" name="et-1" description="Transfer nodes">
        <prefix type="v4">192.0.2.0/25</prefix>
        <prefix type="v6">2001:DB8:1::/49</prefix>
      </port>
      <port of_port_id="2" type="lan">
        <prefix type="ipv4">192.0.2.128/25</prefix>
      </port>
      <port of_port_id="3" type="wan"/>
      <port of_port_id="4" type="fw_lan"/>
      <port of_port_id="5" type="fw_wan"/>
      <sensor_group group_id="north" bw="10G" admin_state="active" description="Bâtiment nord">
        <sensor of_port_id="6" sensor_id="zeek-1"/>
      </sensor_group>
      <sensor_group group_id="south hall" bw="25G" admin_state="active">
        <sensor of_port_id="7" sensor_id="zeek #2"/>
      </sensor_group>
      <sensor_group group_id="old" bw="1G" admin_state="disabled">
        <sensor of_port_id="8" sensor_id="zeek-3"/>
      </sensor_group>
      <sensor_group group_id="reserve" bw="10G" admin_state="spare">
        <sensor of_port_id="9" sensor_id="zeek-4"/>
      </sensor_group>
    </domain>
  </switch>
</SciPass>
