package main

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/rafthost/raft-host/internal/client/cmdline"
)

func runLine(t *testing.T, args ...string) (status int, stdout, stderr string) {
	var out, errs bytes.Buffer
	status = run(t.Context(), args, strings.NewReader(""), &out, &errs)
	return status, out.String(), errs.String()
}

func writeFile(t *testing.T, text string) string {
	file := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func TestWrongUsageExitsWithTwo(t *testing.T) {
	const serve = "serve --name a --dir d --key-file k "
	for line, want := range map[string]string{
		"":                                   "a command is needed",
		"stats":                              `did you mean "status"`,
		"shard":                              "a command is needed",
		"shard bogus":                        "unknown command",
		"get":                                "accepts 1 arg",
		"get k --bogus":                      "unknown flag",
		"get k --endpoints nowhere":          "not HOST:PORT",
		"get k --timeout 0":                  "must be positive",
		"put k v --ttl 0s":                   "at least 1ms",
		"put k v --if-absent --if-version 1": "if-absent",
		"incr k 1.5":                         "not a 64-bit integer",
		"shard move 1":                       `"to" not set`,
		"shard move --to a":                  "--all",
		"shard move 1 --all --to a":          "--all",
		"shard move 1 2 --to a --if-index 3": "takes one shard",
		"shard lead x --to a":                "not a shard's ID",
		"dev --shards 16385":                 "1 to 16384",
		"dev --cache-mib 0":                  "from 1 to",
		"serve --name a --dir d":             "key-file",
		serve + "--transport udp":            "quic or tcp",
		serve + "--redis 6379":               "not HOST:PORT",
		serve + "--redis-redirect":           "need --redis",
		serve + "--bootstrap a":              "not NAME=ADDR",
		serve + "--bootstrap a=x:1,a=x:2":    "twice",
		serve + "--join x":                   "not HOST:PORT",
	} {
		status, stdout, stderr := runLine(t, strings.Fields(line)...)
		if status != cmdline.ExitUsage || stdout != "" || !strings.Contains(stderr, want) {
			t.Errorf("%q: status %d, stdout %q, stderr %q; want %q", line, status, stdout, stderr, want)
		}
	}
}

func TestCommandsThatNeedNoCluster(t *testing.T) {
	for line, want := range map[string]string{"version": runtime.Version(), "completion bash": "complete", "help shard move": "--hold", "--help": "Operating:"} {
		if status, stdout, stderr := runLine(t, strings.Fields(line)...); status != 0 || !strings.Contains(stdout, want) {
			t.Errorf("%q: status %d, %.200s%s", line, status, stdout, stderr)
		}
	}
}

func TestKeygenNeverOverwrites(t *testing.T) {
	file := writeFile(t, "mine")
	status, _, _ := runLine(t, "keygen", file)
	if data, _ := os.ReadFile(file); status != cmdline.ExitFailed || string(data) != "mine" {
		t.Errorf("status %d, and the file holds %q", status, data)
	}
}

func TestFlagsBeatVariablesWhichBeatTheFile(t *testing.T) {
	t.Setenv("RAFT_HOST_CONFIG", writeFile(t, "\uFEFFname = 'file'\r\nzone = 'file'\r\nKey_File = 'file'\r\nshards = 5\r\ninsecure = true\r\n"+
		"api-names = ['x', 'y']\r\n[bootstrap]\r\nb = 'b:1'\r\na = 'a:1'\r\n"))
	t.Setenv("RAFT_HOST_NAME", "variable")
	t.Setenv("RAFT_HOST_ZONE", "variable")
	cmd := serveCommand()
	cmd.SetErr(new(bytes.Buffer))
	if err := cmd.ParseFlags([]string{"--name", "flag"}); err != nil {
		t.Fatal(err)
	}
	if err := applySettings(cmd); err != nil {
		t.Fatal(err)
	}
	for name, want := range map[string]string{
		"name": "flag", "zone": "variable", "key-file": "file", "shards": "5", "insecure": "true", "api-names": "[x,y]", "bootstrap": "[a=a:1,b=b:1]",
	} {
		if got := cmd.Flag(name).Value.String(); got != want {
			t.Errorf("--%s is %q, want %q", name, got, want)
		}
	}
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	for text, want := range map[string]string{
		"sharts = 3":                          `unknown key "sharts"`,
		"[server]\nname = 'a'":                `unknown key "server"`,
		"shards = 'many'":                     `key "shards"`,
		"name = ['a']":                        `key "name": it takes one string`,
		"key-file = 'a'\nkey_file = 'b'":      "the same key",
		strings.Repeat("#", maxConfigBytes+1): "over the limit",
		"\nname = a":                          "line 2",
	} {
		if status, _, stderr := runLine(t, "serve", "--config", writeFile(t, text)); status != cmdline.ExitUsage || !strings.Contains(stderr, want) {
			t.Errorf("%.99q: status %d, %s", text, status, stderr)
		}
	}
	t.Setenv("RAFT_HOST_SHARDS", "many")
	if status, _, stderr := runLine(t, "dev"); status != cmdline.ExitUsage || !strings.Contains(stderr, "RAFT_HOST_SHARDS") {
		t.Errorf("a bad variable: status %d, %s", status, stderr)
	}
}

func TestNegativeNumbersAreArguments(t *testing.T) {
	for line, want := range map[string]string{
		"incr k -5":              "incr k -- -5",
		"incr k -5 --timeout 1s": "incr k --timeout 1s -- -5",
		"incr --timeout 1s k -5": "incr --timeout 1s k -- -5",
		"put k v --ttl -5":       "put k v --ttl -5",
		"incr k -- -5":           "incr k -- -5",
	} {
		if got := protectNegatives(strings.Fields(line)); !slices.Equal(got, strings.Fields(want)) {
			t.Errorf("%q became %q", line, got)
		}
	}
}

func TestImportStopsAtALineThatIsTooLong(t *testing.T) {
	var stderr bytes.Buffer
	line := bytes.NewReader(make([]byte, maxLineBytes+1))
	unused := httptest.NewServer(http.NotFoundHandler())
	defer unused.Close()
	status := run(t.Context(), []string{"import", "--endpoints", unused.Listener.Addr().String()}, line, &stderr, &stderr)
	if status != cmdline.ExitFailed || !strings.Contains(stderr.String(), "line 1: the line is over the limit") {
		t.Errorf("status %d, %s", status, &stderr)
	}
}

func TestParseRecord(t *testing.T) {
	for line, want := range map[string]string{
		`{"key":"k","value":""}`:                         "k=",
		`{"Key":"","value_base64":"/w=="}`:               "=\xff",
		`{"key":"\ud83d\ude00","value":"\\ud800"}`:       "😀=\\ud800",
		`{"key":"k","value":"v","version":3}`:            "k=v",
		`{"key":"k","value":"\ud800"}`:                   "not valid Unicode",
		"{\"key\":\"k\",\"value\":\"\xe9\"}":             "not valid Unicode",
		`{"key":"k","value":"v","expires":4e12}`:         "k=v",
		`{"key":"k","value":"v","expires":0.5}`:          "whole number",
		`{"key":"k","value":"v","expires":"2030-01-01"}`: "Unix milliseconds",
		`{"key":"k","value":"v","expires":null}`:         "k=v",
		`{"key":"k","value":3}`:                          `"value" must be a string, not a JSON number`,
		`{"key":"k","value":null}`:                       `"value" is missing`,
		`{"key":"k","valeu":"v"}`:                        `unknown field "valeu"`,
		`{"key":"k","key_base64":"aw==","value":""}`:     "both",
		`{"key":"k","value":"v"}{"key":"l"}`:             "something follows",
		`{"key":"k","value_base64":"!"}`:                 "base64",
		`[{"key":"k","value":"v"}]`:                      "object a line",
	} {
		entry, err := parseRecord([]byte(line))
		if got := string(entry.Key) + "=" + string(entry.Value); err == nil && got != want || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %q, %v; want %q", line, got, err, want)
		}
	}
}
