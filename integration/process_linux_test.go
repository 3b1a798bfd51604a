package integration

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/rafthost/raft-host/internal/testing/harness"
)

func TestNothingThatHappensToTheLogsReaderStopsAHost(t *testing.T) {
	t.Parallel()
	for _, fate := range []string{"stuck", "gone"} {
		t.Run(fate, func(t *testing.T) {
			t.Parallel()
			fifo := filepath.Join(t.TempDir(), "log")
			if err := syscall.Mkfifo(fifo, 0o600); err != nil {
				t.Fatal(err)
			}
			reader, err := syscall.Open(fifo, syscall.O_RDWR|syscall.O_NONBLOCK|syscall.O_CLOEXEC, 0)
			if err != nil {
				t.Fatal(err)
			}
			for err == nil { // until the pipe is full
				_, err = syscall.Write(reader, make([]byte, 4096))
			}
			c := harness.New(t, "tcp", "--shards", "1", "--log-level", "debug")
			h := c.Add("a")
			h.Process = harness.SpawnProgram(t, "host a", "sh", nil,
				slices.Concat([]string{"-c", `exec "$@" 2>"$0"`, fifo, harness.Command(t.Context()).Path}, h.Args)...)
			c.Must("put", "k", "before")
			if fate == "gone" {
				syscall.Close(reader)
			} else {
				defer syscall.Close(reader)
			}
			h.Signal(syscall.SIGHUP) // it logs that
			c.Must("put", "k", "after")
			h.Stop()
		})
	}
}

func TestSIGHUPReloadsWhatItCanAndNamesTheRest(t *testing.T) {
	t.Parallel()
	const token = "a-token-0123456789"
	config, tokens := filepath.Join(t.TempDir(), "host.toml"), filepath.Join(t.TempDir(), "tokens")
	write := func(file, text string) {
		if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	write(config, "zone = 'x'\nshards = 9\nlog-level = 'error'")
	write(tokens, "admin "+token)
	c := harness.New(t, "tcp", "--shards", "1", "--config", config, "--api-tokens", tokens)
	h := c.Add("a")
	h.Spawn()
	c.Must("put", "k", "v", "--token", token)

	write(config, "zone = 'y'\nshards = 8")
	h.Signal(syscall.SIGHUP)
	h.AwaitOutput(`"settings":"zone"`) // a warning, and the flag still beats the file
	write(config, "zone = ")
	write(tokens, "# admin "+token+"\nadmin another-token-0123456789")
	h.Signal(syscall.SIGHUP)
	h.AwaitOutput("keeping the earlier settings")
	if status, _ := fetch(t, nil, "http://"+h.API+"/metrics", "", "Authorization", "Bearer "+token); status != http.StatusUnauthorized {
		t.Errorf("a token that was commented out got status %d", status)
	}
	h.Stop()
}

func TestARemovedHostSaysSoAndNeverReportsReady(t *testing.T) {
	t.Parallel()
	c := harness.New(t, "tcp", "--shards", "1", "--replicas", "1", "--election-timeout", "300ms")
	c.Found("a")
	old := c.Add("b", "--join", c.Host("a").Peer)
	c.Must("balance", "off")
	c.Start(old)
	c.Must("host", "drain", "b")
	c.Must("host", "remove", "b")
	for start, want := range []int{1, 1, 78} {
		if start == 2 {
			old.SetFlag("--removed-exit-status", fmt.Sprint(want))
		}
		if start > 0 {
			old.Spawn()
		}
		status, output := old.Wait(), old.Output()
		if status != want || !strings.Contains(output, `"b" was removed from its cluster`) || strings.Contains(output, "fault") || start > 0 && strings.Contains(output, "ready") {
			t.Errorf("run %d ended with status %d, want %d:\n%s", start+1, status, want, output)
		}
	}
}
