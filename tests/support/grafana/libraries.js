// What dashboard.js uses of Grafana's libraries. tests/get_servers.sh bundles this into .tools/grafana.js.
export * as data from "@grafana/data";
export * as runtime from "@grafana/runtime";
export * as scenes from "@grafana/scenes";
export * as rxjs from "rxjs";
export { PrometheusDatasource } from "@grafana/prometheus";
