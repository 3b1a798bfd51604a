// Package models has two models of the protocols, which the spin model checker searches exhaustively.
package models

import (
	"flag"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

var spin = flag.Bool("spin", false, "check the models, which needs spin and gcc")

// variants finds the names by which a model takes out a rule, or shows that it reaches a state.
var variants = regexp.MustCompile(`(?m)^#(?:ifn?def |\w+ defined\()(\w+)`)

func TestModels(t *testing.T) {
	if !*spin {
		t.Skip("give -spin to run it")
	}
	for _, name := range []string{"commit.pml", "joint.pml"} {
		source, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			output := search(t, source, "", "-O1")
			if !strings.Contains(output, "errors: 0") || strings.Contains(output, "not completed") || strings.Contains(output, "too small") {
				t.Fatal(output)
			}
			t.Log(regexp.MustCompile(`\d+ states, stored`).FindString(output))
		})
		seen := map[string]bool{}
		for _, match := range variants.FindAllStringSubmatch(string(source), -1) {
			if variant := match[1]; !seen[variant] {
				seen[variant] = true
				t.Run(name+"/"+variant, func(t *testing.T) {
					t.Parallel()
					// A breadth-first search finds a short history soonest.
					violation := regexp.MustCompile(`pan:1: assertion violated.*`).FindString(search(t, source, variant, "-O0", "-DBFS"))
					if violation == "" || strings.Contains(violation, "array index") {
						t.Fatalf("no assertion of the model fails: %s", violation)
					}
					t.Logf("%.100s", violation)
				})
			}
		}
	}
}

func search(t *testing.T, source []byte, variant string, flags ...string) (output string) {
	dir := t.TempDir()
	if variant != "" {
		source = append([]byte("#define "+variant+"\n"), source...)
	}
	if err := os.WriteFile(filepath.Join(dir, "model.pml"), source, 0o600); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{
		{"spin", "-a", "model.pml"},
		append([]string{"gcc", "-w", "-DSAFETY", "-DNOREDUCE", "-DMEMLIM=2048", "-o", "pan", "pan.c"}, flags...),
		{filepath.Join(dir, "pan"), "-n", "-w22"},
	} {
		cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
		cmd.Dir = dir
		out, err := cmd.CombinedOutput()
		if output = string(out); err != nil {
			t.Fatalf("%s: %v\n%s", args[0], err, out)
		}
	}
	return output
}
