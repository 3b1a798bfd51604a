package observe

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/rafthost/raft-host/cluster"
	"github.com/rafthost/raft-host/host"
	"github.com/rafthost/raft-host/internal/core/telemetry"
	"go.opentelemetry.io/otel/trace"
)

// set makes an environment of NAME=VALUE pairs, whose names lack "OTEL_", and returns its log.
func set(t *testing.T, pairs string) (environment, *strings.Builder) {
	for pair := range strings.FieldsSeq(pairs) {
		name, value, _ := strings.Cut(pair, "=")
		t.Setenv("OTEL_"+name, value)
	}
	log := new(strings.Builder)
	return environment{slog.New(slog.NewTextHandler(log, nil))}, log
}

func TestNothingIsExportedWithoutASoundEndpoint(t *testing.T) {
	const endpoint = "EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1 "
	for pairs, want := range map[string]struct {
		traces, metrics string
		warns           bool
	}{
		"TRACES_EXPORTER=otlp":                            {},
		"EXPORTER_OTLP_ENDPOINT=127.0.0.1:1":              {warns: true},
		"EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1":  {traces: "http/protobuf"},
		endpoint + "METRICS_EXPORTER=None":                {traces: "http/protobuf"},
		endpoint + "EXPORTER_OTLP_METRICS_PROTOCOL=GRPC":  {"http/protobuf", "grpc", false},
		endpoint + "EXPORTER_OTLP_PROTOCOL=something/new": {"http/protobuf", "http/protobuf", true},
	} {
		t.Run(pairs, func(t *testing.T) {
			e, log := set(t, pairs)
			if traces, metrics := e.protocol("TRACES"), e.protocol("METRICS"); traces != want.traces || metrics != want.metrics || (log.Len() > 0) != want.warns {
				t.Errorf("traces go by %q and metrics by %q, and the log is %q", traces, metrics, log)
			}
		})
	}
}

func TestBadSettingsForBatchesAreLoggedAndIgnored(t *testing.T) {
	for pair, warns := range map[string]bool{
		"BSP_MAX_QUEUE_SIZE=-1": true, "BSP_MAX_QUEUE_SIZE=999999999999999999": true, "BSP_MAX_QUEUE_SIZE=100": false,
		"BSP_MAX_EXPORT_BATCH_SIZE=-1": true, "BSP_SCHEDULE_DELAY=0": true, "BSP_SCHEDULE_DELAY=5s": true, "BSP_SCHEDULE_DELAY=50": false,
	} {
		t.Run(pair, func(t *testing.T) {
			// With no span to export, nothing is dialled.
			e, log := set(t, "EXPORTER_OTLP_TRACES_ENDPOINT=http://127.0.0.1:1 "+pair)
			opened, err := Open(&host.Config{Name: "a"}, "test", e.log)
			if err != nil {
				t.Fatal(err)
			}
			defer opened.Close()
			if name, _, _ := strings.Cut(pair, "="); strings.Contains(log.String(), name) != warns {
				t.Errorf("the log is %q", log)
			}
		})
	}
}

func TestTheSamplersVariablesDecideWhatIsTraced(t *testing.T) {
	// begun counts the traces that two requests with no context begin, at once.
	type outcome struct {
		begun              int
		sampled, unsampled bool // whether a caller of that kind is traced
	}
	for pairs, want := range map[string]outcome{
		"":                                      {1, true, false},
		"TRACES_SAMPLER=nonsense":               {1, true, false},
		"PROPAGATORS=baggage":                   {1, false, false},
		"TRACES_SAMPLER=ALWAYS_ON":              {2, true, true},
		"TRACES_SAMPLER=always_off":             {0, false, false},
		"TRACES_SAMPLER=parentbased_always_on":  {2, true, false},
		"TRACES_SAMPLER=parentbased_always_off": {0, true, false},
		"TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=0":   {0, false, false},
		"TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=NaN": {1, true, false},
	} {
		t.Run(pairs, func(t *testing.T) {
			e, _ := set(t, pairs)
			daemon := Telemetry{sampler: e.sampler()}
			traced := func(flags string) bool {
				ctx := daemon.Adopt(t.Context(), "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-"+flags, "")
				return trace.SpanContextFromContext(ctx).IsSampled()
			}
			got := outcome{sampled: traced("01"), unsampled: traced("00")}
			synctest.Test(t, func(*testing.T) { // in which no pause can pass
				for range 2 {
					if daemon.sampler != nil && daemon.sampler.begins(1) {
						got.begun++
					}
				}
			})
			if got != want {
				t.Errorf("got %+v, want %+v", got, want)
			}
		})
	}
}

func TestTheJournalKnowsTheDirectory(t *testing.T) {
	if telemetry.Directory != cluster.DirectoryID {
		t.Errorf("it leaves out shard %d, and the directory is %d", telemetry.Directory, cluster.DirectoryID)
	}
}
