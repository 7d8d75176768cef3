rule report:
    output:
        "out/report.txt",
    shell:
        "echo {config[title]} | cat - {input:q} > {output}"
