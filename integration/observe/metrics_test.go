package observe

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

const (
	alertRules = "../../docs/alerts.yml"
	dashboard  = "../../docs/dashboard.json"
	manual     = "../../docs/telemetry.md"
)

func promtool(t *testing.T, stdin string, args ...string) {
	t.Helper()
	path, err := exec.LookPath("promtool")
	if err != nil {
		t.Skip("promtool is not installed")
	}
	if r := harness.RunProgram(t, path, nil, stdin, args...); r.Status != 0 {
		t.Errorf("promtool %s: %v", strings.Join(args, " "), r)
	}
}

func TestEachAlertFiresOnItsFaultAlone(t *testing.T) {
	t.Parallel()
	promtool(t, "", "check", "rules", alertRules)
	promtool(t, "", "test", "rules", "testdata/alerts_test.yml")
}

func TestTheDashboardsQueriesAreValidAndPlotAllThatAlertsWatch(t *testing.T) {
	t.Parallel()
	plotted := metricsIn(t, dashboard)
	for name := range metricsIn(t, alertRules) {
		if !plotted[name] {
			t.Errorf("an alert watches %s, which no panel plots", name)
		}
	}
	text, err := os.ReadFile(dashboard)
	check(t, err)
	var board struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	check(t, json.Unmarshal(text, &board))
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for i, p := range board.Panels {
		for j, target := range p.Targets {
			rules += fmt.Sprintf("  - {record: 'panel:%d:%d', expr: %q}\n", i, j, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	path := filepath.Join(t.TempDir(), "rules.yml")
	check(t, os.WriteFile(path, []byte(rules), 0o600))
	promtool(t, "", "check", "rules", path)
}

// metricsIn returns the metrics that a file names, without the suffixes of a histogram's series.
func metricsIn(t *testing.T, path string) map[string]bool {
	text, err := os.ReadFile(path)
	check(t, err)
	named := map[string]bool{}
	for _, name := range regexp.MustCompile(`\braft_host_[a-z_]+`).FindAllString(string(text), -1) {
		named[strings.TrimSuffix(strings.TrimSuffix(name, "_bucket"), "_count")] = true
	}
	return named
}

func TestMetricsAreThoseOfTheManual(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "quic", "--shards", "3")
	c.Found("a", "b", "c")
	url, kv := "http://"+c.Host("a").API+"/metrics", c.Client()
	documented := metricsIn(t, manual)
	for _, path := range []string{alertRules, dashboard} {
		for name := range metricsIn(t, path) {
			if !documented[name] {
				t.Errorf("%s uses %s, which is not in the manual", path, name)
			}
		}
	}

	delete(documented, "raft_host_certificate_expiry_timestamp_seconds") // these hosts have no certificates
	if harness.Transport("quic") != "quic" {
		maps.DeleteFunc(documented, func(name string, _ bool) bool { return strings.HasPrefix(name, "raft_host_quic_") })
	}

	var scraped string
	harness.Eventually(t, func() error { // some metrics are sampled, and appear later
		_, err := kv.Increment(t.Context(), []byte("n"), 1)
		check(t, err)
		scraped = ask(t, url, "", nil)
		for name := range documented {
			if !strings.Contains(scraped, "# TYPE "+name+" ") {
				return fmt.Errorf("%s is not served", name)
			}
		}
		return nil
	})
	for _, served := range regexp.MustCompile(`# TYPE (raft_host_\w+)`).FindAllStringSubmatch(scraped, -1) {
		if !documented[served[1]] {
			t.Errorf("%s is not in the manual", served[1])
		}
	}
	t.Run("promtool", func(t *testing.T) { promtool(t, scraped, "check", "metrics") })

	t.Run("an exemplar leads to its trace", func(t *testing.T) {
		exemplar := regexp.MustCompile(`(?m)^raft_host_stage_duration_seconds_bucket.* # \{.*trace_id="(\w{32})"`)
		var found []string
		harness.Eventually(t, func() error {
			c.Must("trace", "put", "k", "v")
			if found = exemplar.FindStringSubmatch(ask(t, url, "", http.Header{"Accept": {"application/openmetrics-text; version=1.0.0"}})); found == nil {
				return fmt.Errorf("no line matches %v", exemplar)
			}
			return nil
		})
		if text := c.Must("trace", "show", found[1]); !strings.Contains(text, "critical path: ") {
			t.Errorf("the trace is\n%s", text)
		}
	})

	t.Run("top lists the hosts and the busy shard", func(t *testing.T) {
		text := c.Must("top")
		if !regexp.MustCompile(`(?s)3 hosts, 3 shards.*\na .*\nb .*\nc .*\nSLOWEST[^\n]*\n\d .*\nBUSIEST[^\n]*\n\d `).MatchString(text) {
			t.Errorf("top printed\n%s", text)
		}
	})

	t.Run("replicas that sleep for want of a quorum are leaderless", func(t *testing.T) {
		c.Host("b").Kill()
		c.Host("c").Kill()
		harness.Eventually(t, func() error {
			scraped := ask(t, url, "", nil)
			for _, want := range []string{`replicas{state="asleep"} 4`, `replicas{state="leaderless"} 4`, `peer_live{peer="b"} 0`} {
				if !strings.Contains(scraped, want) {
					return fmt.Errorf("no %s", want)
				}
			}
			return nil
		})
	})
}
