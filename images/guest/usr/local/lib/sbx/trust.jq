# Adds trust in the sandbox's CA to an OCI spec, or to the process of a `runc exec`.

def is_stock: endswith("/ca-certificates.crt") or endswith("/ca-bundle.crt") or endswith("/ssl/cert.pem");

# A variable that the image or the user set stays, unless it only names the image's stock certificates.
def with_variables:
  reduce ($wanted[0] | to_entries[]) as $new (.env // [];
    ($new.key + "=") as $start
    | (map(select(startswith($start)) | ltrimstr($start)) | last // "") as $old
    | if $new.key == "JAVA_TOOL_OPTIONS" and ($old | contains("trustStore") | not) then
        map(select(startswith($start) | not)) + [$start + ($old + " " + $new.value | ltrimstr(" "))]
      elif $old == "" or ($old | is_stock) then
        map(select(startswith($start) | not)) + [$start + $new.value]
      else . end);

if has("ociVersion") | not then .env = with_variables
elif any(.mounts[]?; .destination == "/dev") then
  .process.env = (.process | with_variables)
  | .mounts += [{destination: "/dev/sbx-trust", source: "/etc/sbx/trust", type: "bind", options: ["rbind", "ro"]}]
else . end
