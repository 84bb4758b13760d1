// Grafana's types, as they look in JSON. The test assigns the dashboard to the last.
import type * as schema from "@grafana/schema";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as series from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

// TypeScript does not take a plain string for a member of an enum.
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

// Grafana's Panel leaves these two open, as each kind of panel has its own.
type Panel<Kind, Options, Custom> = Omit<schema.Panel, "type" | "options" | "fieldConfig"> & {
  type: Kind;
  options: Options;
  fieldConfig: Omit<schema.FieldConfigSource, "defaults"> & {
    defaults: Omit<schema.FieldConfig, "custom"> & { custom?: Custom };
  };
};

type Drawn = Panel<"stat", stat.Options, never> | Panel<"timeseries", series.Options, series.FieldConfig>;
type Row = Omit<schema.RowPanel, "panels"> & { panels: Drawn[] };

export type Dashboard = Json<Omit<schema.Dashboard, "panels"> & { panels: (Row | Drawn)[] }>;
