package main

import (
	"bytes"
	"context"
	"encoding/json"
	"encoding/xml"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/synctest"
)

func TestMain(m *testing.M) {
	if len(os.Args) == 2 && os.Args[1] == childArgument {
		main()
		return
	}
	m.Run()
}

// bench runs a command, requires that it leaves no data behind, and returns its output.
func bench(t *testing.T, line string) string {
	t.Helper()
	dir, err := os.MkdirTemp(".", ".data-test-") //nolint:usetesting // The system's temporary directory may be in memory.
	if err != nil {
		t.Fatal(err)
	}
	defer os.RemoveAll(dir)
	var out bytes.Buffer
	if err := run(t.Context(), append(strings.Fields(line), "--dir", dir), &out, t.Output()); err != nil {
		t.Fatal(err)
	}
	if err := os.Remove(dir); err != nil {
		t.Error(err)
	}
	return out.String()
}

func TestCompareGivesRatios(t *testing.T) {
	t.Parallel()
	var got []struct {
		Name              string
		Ours, Peer, Ratio float64
	}
	if err := json.Unmarshal([]byte(bench(t, "compare --only latency,reads --json --runs 1 --duration 50ms")), &got); err != nil {
		t.Fatal(err)
	}
	if len(got) != 2 || got[0].Name != "latency" || got[1].Name != "reads" {
		t.Fatalf("the rows are %+v", got)
	}
	for _, r := range got {
		if r.Ours <= 0 || r.Peer <= 0 || r.Ratio != r.Ours/r.Peer {
			t.Errorf("the row is %+v", r)
		}
	}
}

func TestScaleDrawsAPointForEachSize(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), "chart.svg")
	bench(t, "scale --ours --transport tcp --groups 1,10 --runs 1 --duration 50ms --svg "+path)
	svg, err := os.ReadFile(path)
	var got struct {
		Points []struct{} `xml:"circle"`
	}
	if err := errors.Join(err, xml.Unmarshal(svg, &got)); err != nil || len(got.Points) != 2 {
		t.Errorf("%d points, and error %v, in:\n%s", len(got.Points), err, svg)
	}
}

func TestCommandsReachTheirLastFigure(t *testing.T) {
	t.Parallel()
	for line, want := range map[string]string{
		"idle --groups 48 --sleep 0s --duration 200ms --busy 50ms --runs 1": "a sleeping group's first write",
		"names --names 150,300 --idle 50ms --busy 10ms":                     "finding one",
		"failover --groups 9 --many 30":                                     "all have leaders, unasked",
		"tracing --library --runs 1 --duration 50ms":                        "8192 in flight: throughput lost at 1%",
		"snapshot --mib 32 --quiet 100ms":                                   "all 512",
	} {
		t.Run(strings.Fields(line)[0], func(t *testing.T) {
			t.Parallel()
			if out := bench(t, line); !strings.Contains(out, want) {
				t.Errorf("no %q in:\n%s", want, out)
			}
		})
	}
}

func TestApartRunsEachHostByItsOwnCommand(t *testing.T) {
	t.Parallel()
	self, err := os.Executable()
	ports, portErr := freeAddrs(1)
	if err := errors.Join(err, portErr); err != nil {
		t.Fatal(err)
	}
	_, port, _ := strings.Cut(ports[0], ":")
	line := "apart --ours --only g48-sync --duration 50ms --port " + port
	for _, ip := range []string{"127.0.0.2", "127.0.0.3", "127.0.0.4"} {
		line += " --machine " + ip + "=" + self
	}
	if out := bench(t, line); !strings.Contains(out, "k/s") || strings.Contains(out, " 0.0 k/s") {
		t.Errorf("no rate in:\n%s", out)
	}
}

// claimed is a system that reports whatever totals it is given.
type claimed struct {
	system
	totals []uint64
}

func (c claimed) applied() []uint64 { return c.totals }

func TestVerifyAcceptsOnlyTotalsThatTheOutcomesExplain(t *testing.T) {
	for _, c := range []struct {
		totals []uint64
		valid  bool
	}{
		{[]uint64{10, 10, 10}, true},
		{[]uint64{11, 11, 11}, true},
		{[]uint64{9, 9, 9}, false},
		{[]uint64{10, 10, 9}, false},
		{[]uint64{10, 11, 10}, false},
		{[]uint64{12, 12, 12}, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			err := verify(context.Background(), claimed{totals: c.totals}, outcomes{succeeded: 10, failed: 1, refused: 5})
			if (err == nil) != c.valid {
				t.Errorf("totals %v gave %v", c.totals, err)
			}
		})
	}
}
