package statedb

import "go.opentelemetry.io/otel/metric"

// Meter gives a provider the database's metrics, such as its size and its stalls, until the
// database is closed. Package admin calls it for its Config.Storage.
func (db *DB) Meter(provider metric.MeterProvider) error { return db.disk.Meter(provider) }
